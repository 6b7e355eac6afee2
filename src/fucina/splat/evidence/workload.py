"""Training as a workload: the steps from one refinement to the next, again and again."""

from functools import cached_property
from itertools import cycle
from pathlib import Path

import numpy as np

from fucina.device import Device, Launch
from fucina.errors import InputError
from fucina.evidence.gates import Gate
from fucina.evidence.variants import Choices, Risk
from fucina.evidence.workload import Cost, Run, Subject, Workload, digest_files
from fucina.splat.evidence.cases import JOB
from fucina.splat.evidence.costs import Load, cost_of, measure_load
from fucina.splat.evidence.judging import Judge
from fucina.splat.evidence.situation import Situation, from_file, warmed_up
from fucina.splat.formats import RESULT_NAME
from fucina.splat.scenes import largest_sides, load_scene, spread
from fucina.splat.training.checkpoint import CHECKPOINT_NAME, load_checkpoint, require_views
from fucina.splat.training.recipe import Schedule

_PIXELS_IN_A_CPU_ROUND = 700_000
_LEAST_STEPS_ON_A_GPU = 10  # The wait at the end of a round must stay a small part of it.
_SHORT_RUN_ON_HOST, _SHORT_RUN = 40, 2000


def open_workload(
    scene: Path, device: Device, checkpoint: Path | None = None, max_resolution: int | None = None
) -> Workload:
    """Start from a checkpoint, splats or a run's folder; without one, from a short warm-up."""
    if checkpoint is not None and checkpoint.is_dir():
        found = [p for name in (CHECKPOINT_NAME, RESULT_NAME) if (p := checkpoint / name).exists()]
        if not found:
            raise InputError(f"{checkpoint} holds neither {CHECKPOINT_NAME} nor {RESULT_NAME}.")
        checkpoint = found[0]
    if checkpoint is None or checkpoint.suffix.lower() != ".npz":
        loaded = load_scene(scene, max_resolution, hold_out=True)
        views = loaded.views("train")
        snapshot = from_file(device, views, checkpoint) if checkpoint else warmed_up(device, loaded)
    else:
        snapshot, source = load_checkpoint(checkpoint)
        loaded = load_scene(scene, source.max_resolution, source.hold_out)
        require_views(checkpoint, source, loaded)
        if max_resolution is not None:
            loaded = load_scene(scene, max_resolution, source.hold_out)
    digests = {"photographs": digest_files(view.path for view in loaded.views("train"))}
    if checkpoint is not None:
        digests["checkpoint"] = digest_files([checkpoint])
    return _Training(Situation(device, loaded, snapshot), digests)


class _Training(Workload):
    """A GPU's round is the whole `interval`, from one refinement to the next.

    A CPU's is a part of it, and the parts take turns, so refinement is as rare as in a run.
    """

    job = JOB

    def __init__(self, situation: Situation, digests: dict[str, str]) -> None:
        self.situation, self.device = situation, situation.device
        snapshot, cameras = situation.snapshot, [view.camera for view in situation.views]
        schedule = Schedule(snapshot.settings, snapshot.recipe, cameras, snapshot.scene_size)
        first, end = schedule.last_stop(snapshot.step), schedule.next_stop(snapshot.step)
        self._shrink = schedule.shrink(first)
        width, height = (side // self._shrink for side in largest_sides(situation.views))
        self.interval = range(first, end)
        least, most = min(_LEAST_STEPS_ON_A_GPU, end - first), end - first
        if self.device.on_host:
            least, most = 1, min(max(_PIXELS_IN_A_CPU_ROUND // max(width * height, 1), 1), most)
        self._lengths = [steps for steps in range(least, most + 1) if (end - first) % steps == 0]
        self.shorten_rounds(1)  # It sets `steps` and `round`.
        settings: dict[str, str | int | float] = {
            "step": snapshot.step,
            "steps": snapshot.settings.steps,
            "seed": snapshot.settings.seed,
            "splats": situation.held.splats,
            "views": len(cameras),
            "pixels": f"{width} × {height}",
        }
        self.subject = Subject(situation.scene.path.resolve().name, "real", digests, settings)
        self._judge = Judge(situation, _SHORT_RUN_ON_HOST if self.device.on_host else _SHORT_RUN)

    @cached_property
    def load(self) -> Load:
        cameras = [view.camera.shrunk(self._shrink) for view in spread(self.situation.views, 8)]
        return measure_load(self.device, self.situation.renderer, cameras)

    def start(self, choices: Choices) -> Run:
        return _Rounds(self, choices)

    def shorten_rounds(self, length: float) -> float:
        shortest, full = self._lengths[0], self._lengths[-1]
        self.steps = max(steps for steps in self._lengths if steps <= max(length * full, shortest))
        self.round = f"{self.steps} step{'s' * (self.steps > 1)} of training"
        return self.steps / full

    def judge(self, a: Choices, b: Choices, risk: Risk, seconds: float) -> list[Gate]:
        return self._judge.gates(a, b, risk, seconds)


class _Rounds(Run):
    """Every round starts from the snapshot's splats, and takes the next views of the schedule."""

    def __init__(self, workload: _Training, choices: Choices) -> None:
        self._workload, self._steps = workload, workload.steps
        self._starts = cycle(workload.interval[:: self._steps])
        self._trainer = workload.situation.trainer(choices)
        self._trainer.require_edits_used()

    def prepare(self) -> None:
        trainer = self._trainer
        trainer.step = next(self._starts)
        if trainer.targets.slots >= self._steps or trainer.targets.holds_all:
            trainer.fetch_targets(trainer.step + self._steps)
        trainer.model.restore(self._workload.situation.held)
        self._workload.device.synchronize()

    def advance(self) -> None:
        self._trainer.advance(self._steps)

    def cost(self, launch: Launch) -> Cost | None:
        workload, canvas = self._workload, self._trainer.canvas
        differing = int(np.count_nonzero(workload.device.read(canvas.errors)[:, :3, 0]))
        windows = min(differing * canvas.launcher.shapes.patch**2, 3 * int(workload.load.pixels))
        return cost_of(launch, canvas, workload.situation.held.splats, workload.load, windows)
