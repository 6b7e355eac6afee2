"""A whole run: from a scene on disk to a `.ply`, with progress and checkpoints."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fucina.device import open_device
from fucina.errors import CapacityError, InputError, StorageError
from fucina.evidence.stored import choose
from fucina.extras import needing
from fucina.progress import log, progress
from fucina.signals import stops_noted
from fucina.sizes import parse_size
from fucina.splat.arguments import as_strings, as_switch, as_whole
from fucina.splat.bearings import Bearings
from fucina.splat.formats import RESULT_NAME
from fucina.splat.kernels.variants import JOB_NAME, stages
from fucina.splat.photos import SCENE_NAME, posed_scene
from fucina.splat.photos.capture import find_capture
from fucina.splat.scenes import Scene, View, load_scene
from fucina.splat.training import results
from fucina.splat.training.checkpoint import (
    CHECKPOINT_NAME,
    Source,
    load_checkpoint,
    require_views,
    save_checkpoint,
)
from fucina.splat.training.recipe import Settings
from fucina.splat.training.targets import TargetPool
from fucina.splat.training.trainer import Snapshot, Trainer
from fucina.splat.viewer import LAST_PORT, PORT
from fucina.storage import require_disk

CHECKPOINT_SECONDS = 60.0
_PLY_BYTES_PER_SPLAT = 248
_TURN_SECONDS = 0.1  # Between looks at the bar, the clock, the viewer and Ctrl-C.


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """What `train` wrote, and what that took."""

    path: Path
    """The `.ply`, which `load` reads."""
    steps: int
    """Of the whole run, with those before it was resumed."""
    splats: int
    """How many were written."""
    seconds: float
    """Of this call's training: without solving poses, compiling kernels or writing the result."""
    exports: tuple[Path, ...]
    """The files of the formats that `export` named."""


def train(
    scene: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    steps: int | None = None,
    max_splats: int | None = None,
    seed: int | None = None,
    max_resolution: int | None = None,
    hold_out: bool | None = None,
    exposure: bool | None = None,
    antialias: bool | None = None,
    image_cache: int | str | None = None,
    frames: int | None = None,
    export: Iterable[str] = (),
    upright: bool = False,
    view: bool = False,
    port: int = PORT,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    threads: int | None = None,
    variants: Iterable[str] = (),
) -> TrainingResult:
    """Fit splats to a scene, a folder of photographs or a video, and write `output/splats.ply`.

    Ctrl-C or SIGTERM saves a checkpoint, and then raises `KeyboardInterrupt`.

    Args:
        scene: A posed scene, a folder of photographs, a `.zip` of either, or a video.
        output: The folder to write to. It is made if it is missing.
        steps: Each trains on one view, and all schedules scale with them. By default, 30,000.
        max_splats: Growth stops here. By default it follows from the photographs' pixels.
        seed: For every random choice. By default, 0.
        max_resolution: Photographs are shrunk to this long side. By default, 1,920.
        hold_out: Keep every 8th view out of a scene that has no split of its own.
        exposure: Fit a gain for each photograph and colour.
        antialias: Train with Mip-Splatting's 2D filter.
        image_cache: The most memory for decoded photographs, in bytes or as `"2GB"`. By default,
            4 GiB or a quarter of what is free.
        frames: How many to take of a video. By default three a second, from 120 to 300.
        export: Further formats to write, of `compressed.ply`, `splat`, `spz` and `sog`.
        upright: Level and centre what is written, by the cameras.
        view: Serve a live viewer on loopback.
        port: The viewer's, or the next that is free. With 0, any.
        resume: Go on from the checkpoint in `output`. The arguments from `steps` to `antialias`,
            and `frames`, are then that run's, and may be left out.
        overwrite: Replace an earlier result, checkpoint or set of solved poses in `output`.
        device: `auto`, `cpu`, `cuda`, `webgpu` or `metal`.
        threads: How many the CPU uses. By default, one for each usable core.
        variants: Each is written `stage=name` or `stage=FILE`, and overrides an audit's choice.
    """
    switches = {"upright": upright, "view": view, "resume": resume, "overwrite": overwrite}
    for name, value in switches.items():
        as_switch(name, value)
    port, variants = as_whole("port", port, 0, LAST_PORT), as_strings("variants", variants)
    cache_bytes = None if image_cache is None else parse_size(image_cache, "The image cache")
    training = _given(steps=steps, max_splats=max_splats, seed=seed)
    training |= _given(exposure=exposure, antialias=antialias)
    reading = _given(max_resolution=max_resolution, hold_out=hold_out, frames=frames)
    settings, source = Settings(**training), Source(**reading)

    folder = Path(output)
    checkpoint, snapshot = folder / CHECKPOINT_NAME, None
    results.check_output(folder, resume, overwrite)
    exports = results.export_paths(folder, as_strings("export", export), overwrite or resume)
    if view:
        with needing("viewer", "The viewer"):
            from fucina.splat.viewer.live import LiveView
    if resume:
        snapshot, source = load_checkpoint(checkpoint)
        _require_same(checkpoint, training | reading, asdict(snapshot.settings) | asdict(source))

    with open_device(device, threads) as opened, ExitStack() as stack:
        choices = choose(JOB_NAME, stages(opened.backend), opened, variants)
        loaded = _posed(Path(scene), folder, source, overwrite, threads)
        views = loaded.views("train")
        source = require_views(checkpoint, source, loaded)
        results.require_writable(folder)
        snapshot = snapshot or Snapshot.at_start(views, loaded.points, settings)
        targets = TargetPool(opened, views, choices["targets"] == "resident", cache_bytes)
        trainer = Trainer(opened, views, snapshot, choices, targets=targets)
        trainer.require_edits_used()
        del snapshot
        require_disk(folder / RESULT_NAME, _PLY_BYTES_PER_SPLAT * _likely_splats(trainer, views))
        look = None
        if view:
            look = stack.enter_context(closing(LiveView(opened, trainer, loaded, port))).look
        _announce(trainer, views)
        start, interrupted = time.perf_counter(), stack.enter_context(stops_noted())
        _run_to_end(trainer, interrupted, lambda: _save(checkpoint, trainer, source), look)
        seconds = time.perf_counter() - start
        splats = trainer.model.splats()
        bearings = Bearings.of_cameras([view.camera for view in views], splats.means)
        final = bearings.levelled(splats) if upright else (splats, bearings)
        written = results.write_results(folder, exports, *final)
    return TrainingResult(
        path=folder / RESULT_NAME,
        steps=trainer.step,
        splats=written,
        seconds=seconds,
        exports=tuple(exports),
    )


def _posed(path: Path, folder: Path, source: Source, overwrite: bool, threads: int | None) -> Scene:
    """Load a scene, after solving its poses into `folder` if it has none."""
    if capture := find_capture(path):
        path = folder / SCENE_NAME
        posed_scene(capture, path, source.max_resolution, source.frames, overwrite, threads)
    return load_scene(path, source.max_resolution, source.hold_out)


def _announce(trainer: Trainer, views: Sequence[View]) -> None:
    step, splats, targets = trainer.step, trainer.model.count, trainer.targets
    log.info("Training on %d views, from step %d with %d splats.", len(views), step, splats)
    if not targets.holds_all:
        log.info("The image cache holds %d of them; --image-cache sets its size.", targets.slots)


def _run_to_end(
    trainer: Trainer,
    interrupted: threading.Event,
    save: Callable[[], bool],
    look: Callable[[float], bool] | None,
) -> None:
    """Train until the last step, or raise `KeyboardInterrupt`.

    `save` tells whether it wrote a checkpoint. `look` is shown the loss, and may ask for a pause.
    """
    saved_at, turn, loss = time.monotonic(), 1, math.nan
    with progress("Training", trainer.schedule.settings.steps - trainer.step) as advance:
        while not (trainer.finished or interrupted.is_set()):
            if look and look(loss):
                continue
            first, start = trainer.step, time.monotonic()
            trainer.advance(turn)
            now = time.monotonic()
            turn = int(np.clip(turn * _TURN_SECONDS / (now - start + 1e-9), 1, 2 * turn))
            loss = trainer.loss if math.isnan(loss) else 0.9 * loss + 0.1 * trainer.loss
            advance(trainer.step - first, f"loss {loss:.4f}, {trainer.model.count:,} splats")
            if now - saved_at >= CHECKPOINT_SECONDS and not trainer.finished:
                save()
                saved_at = time.monotonic()
    if not trainer.finished:
        if save():
            log.info("Stopped at step %d. `splat train --resume` goes on.", trainer.step)
        raise KeyboardInterrupt


def _likely_splats(trainer: Trainer, views: Sequence[View]) -> int:
    """A generous --max-splats says nothing of how many there will be."""
    schedule = trainer.schedule
    usual = schedule.recipe.budget(Settings(schedule.settings.steps), [v.camera for v in views])
    return min(usual, schedule.settings.max_splats or usual)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _require_same(checkpoint: Path, asked: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in asked.items():
        if saved.get(name) != value:
            raise InputError(
                f"{checkpoint} is of a run with {name} {saved.get(name)}, not {value}. "
                "Leave that setting out to go on with it."
            )


def _save(checkpoint: Path, trainer: Trainer, source: Source) -> bool:
    try:
        save_checkpoint(checkpoint, trainer.snapshot(), source)
    except (CapacityError, StorageError) as error:
        log.warning("%s Any earlier checkpoint is kept.", error)
        return False
    return True
