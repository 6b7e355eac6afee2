"""A scene at one stage of its training, from which any number of trainers can start."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fucina.device import Device
from fucina.device.buffer import ceil_div
from fucina.errors import InputError
from fucina.evidence.variants import Choices
from fucina.progress import log, progress
from fucina.splat.formats import load_for_scene
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.pipeline import room_for_pairs
from fucina.splat.renderer import Renderer
from fucina.splat.scenes import Scene, View, largest_sides, spread
from fucina.splat.splats import Splats
from fucina.splat.training.model import Held, Tables
from fucina.splat.training.recipe import FULL_RUN, Recipe, Settings
from fucina.splat.training.start import scene_size
from fucina.splat.training.targets import TargetPool
from fucina.splat.training.trainer import Snapshot, Trainer

_WARM_UP_RUN_ON_HOST, _WARM_UP_RUN = 500, 10_000
_WARM_UP_SHARE = 0.6
"""By then pictures have their full size and the limit on splats is open, and splats still split."""
_LATE_STEP = FULL_RUN * 4 // 5
_FILE_WARM_UP = 20


def warmed_up(device: Device, scene: Scene) -> Snapshot:
    """Return a short run's state, somewhat past its middle."""
    views = scene.views("train")
    settings = Settings(_WARM_UP_RUN_ON_HOST if device.on_host else _WARM_UP_RUN)
    steps = round(_WARM_UP_SHARE * settings.steps)
    log.info("Training %d steps first. --from takes a later stage, with more splats.", steps)
    return _advanced(device, views, Snapshot.at_start(views, scene.points, settings), steps)


def from_file(device: Device, views: Sequence[View], path: Path) -> Snapshot:
    """Start from splats of any format. A few steps give the optimiser a state."""
    splats = load_for_scene(path)
    if not len(splats):
        raise InputError(f"{path} has no splats to train.")
    return _advanced(device, views, late_snapshot(splats, views), _FILE_WARM_UP)


def late_snapshot(splats: Splats, views: Sequence[View]) -> Snapshot:
    """Take finished splats as those of a late step of a full run, which has stopped growing."""
    size = scene_size(splats.means, [view.camera for view in views])
    settings = Settings(max_splats=len(splats), antialias=splats.antialiased)
    return Snapshot(settings, Recipe(), size, _LATE_STEP, Tables.untrained(splats))


def _advanced(device: Device, views: Sequence[View], snapshot: Snapshot, steps: int) -> Snapshot:
    trainer, end = Trainer(device, views, snapshot), snapshot.step + steps
    with progress("Warming up", steps) as advance:
        while turn := min(ceil_div(steps, 20), end - trainer.step):
            trainer.advance(turn)
            advance(turn)
    return trainer.snapshot()


class Situation:
    """Its trainers share the photographs, and one copy of the snapshot on the device."""

    def __init__(self, device: Device, scene: Scene, snapshot: Snapshot) -> None:
        self.device, self.scene, self.views = device, scene, scene.views("train")
        self.snapshot = replace(snapshot, step=min(snapshot.step, snapshot.settings.steps - 1))
        self.held = Held.of(device, snapshot.tables)
        self._pools: dict[str, TargetPool] = {}
        self.renderer = Renderer(device, snapshot.tables.splats(), *largest_sides(self.views))
        most = 0
        for view in spread(self.views, 4):
            self.renderer.render(view.camera)
            most = max(most, int(device.read(self.renderer.pipeline.canvas.count("pairs"))[0]))
        self._pairs = room_for_pairs(most + 1024, device, Launcher(device.backend))

    def trainer(
        self, choices: Choices, snapshot: Snapshot | None = None, held: Held | None = None
    ) -> Trainer:
        """`snapshot` may change the step and the settings, and `held` the splats."""
        if (form := choices["targets"]) not in self._pools:
            self._pools[form] = TargetPool(self.device, self.views, form == "resident")
        snapshot, pool = snapshot or self.snapshot, self._pools[form]
        held = held or self.held
        return Trainer(self.device, self.views, snapshot, choices, self._pairs, pool, held)
