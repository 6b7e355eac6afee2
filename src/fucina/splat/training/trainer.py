"""Runs a schedule on a device. The host plans many steps, replays them, and only then looks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fucina.device import Device, Program
from fucina.device.buffer import Array
from fucina.splat.kernels.launcher import Launcher, Variants
from fucina.splat.kernels.layout import STEP
from fucina.splat.kernels.pipeline import Canvas, Pipeline, room_for_pairs
from fucina.splat.scenes import Points, View
from fucina.splat.training.model import Model, Tables
from fucina.splat.training.recipe import Recipe, Schedule, Settings
from fucina.splat.training.refinement import choose_parents
from fucina.splat.training.start import initial_splats, scene_size, warn_of_awkward_units
from fucina.splat.training.targets import TargetPool

_PLANNED_STEPS = 256


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A run between two steps. Its random choices follow from the seed and the step."""

    settings: Settings
    recipe: Recipe
    scene_size: float
    step: int
    tables: Tables

    @classmethod
    def at_start(
        cls, views: Sequence[View], points: Points, settings: Settings, recipe: Recipe | None = None
    ) -> "Snapshot":
        recipe = recipe or Recipe()
        cameras = [view.camera for view in views]
        warn_of_awkward_units(cameras)
        splats = initial_splats(views, points, settings, recipe)
        return cls(settings, recipe, scene_size(splats.means, cameras), 0, Tables.untrained(splats))


class Trainer:
    """`pairs` and `pool_bytes` change how much memory it starts with, and none of its results."""

    program: Program
    """One whole step. A replay from outside, as for a profile, repeats one of the latest steps."""

    def __init__(
        self,
        device: Device,
        views: Sequence[View],
        snapshot: Snapshot,
        variants: Variants | None = None,
        pairs: int = 1 << 20,
        pool_bytes: int | None = None,
    ) -> None:
        cameras = [view.camera for view in views]
        self.schedule = Schedule(snapshot.settings, snapshot.recipe, cameras, snapshot.scene_size)
        self.step = snapshot.step
        self.loss = float("nan")
        """That of the latest step."""
        self._device = device
        width, height = max(c.width for c in cameras), max(c.height for c in cameras)
        self._canvas = Canvas(device, Launcher(device.backend, variants), width, height)
        self._targets = TargetPool(device, views, self._canvas.image.shape, pool_bytes)
        self._plan = device.allocate((_PLANNED_STEPS,), STEP)
        self.model = Model(device, self._canvas, snapshot.tables)
        self._record(pairs)

    @property
    def finished(self) -> bool:
        return self.step == self.schedule.settings.steps

    def snapshot(self) -> Snapshot:
        run = self.schedule
        return Snapshot(run.settings, run.recipe, run.scene_size, self.step, self.model.tables())

    def advance(self, steps: int) -> None:
        """Take so many steps, or those that are left. How a run is cut up changes nothing."""
        end = min(self.step + steps, self.schedule.settings.steps)
        slots = self._targets.slots
        most = _PLANNED_STEPS if self._targets.holds_all else min(slots, _PLANNED_STEPS)
        while self.step < end:
            stop = min(end, self.schedule.next_stop(self.step), self.step + most)
            plan = self.schedule.plan(self.step, stop)
            wanted = self.schedule.views[self.step : stop].tolist()
            plan["target"] = self._targets.fetch(wanted, self.schedule.shrink(self.step))
            self._replay(plan)
            self.step = stop
            if self.schedule.refines_after(stop):
                self._refine()

    def _replay(self, plan: Array) -> None:
        device, canvas = self._device, self._canvas
        last = plan[-1]
        while len(plan):
            device.write(self._plan, plan[np.arange(_PLANNED_STEPS) % len(plan)])
            device.write(canvas.step, plan[:1])
            for count in ("steps", "overflow"):
                device.write(canvas.count(count), np.zeros(1, np.int32))
            for _ in range(len(plan)):
                self.program.replay()
            state = device.read(canvas.state)[0]
            plan = plan[state["steps"] :]
            if state["overflow"]:
                self._record(room_for_pairs(int(state["pairs_needed"]), device))
        errors = device.read(canvas.errors).sum(axis=0, dtype=np.float64)
        self.loss = float(
            errors[:3].sum(axis=0) @ (last["l1_weight"], last["ssim_weight"])
            + errors[3, 0] * last["alpha_weight"]
        )

    def _refine(self) -> None:
        settings, recipe = self.schedule.settings, self.schedule.recipe
        progress = self.step / settings.steps
        random = np.random.default_rng([settings.seed, 2, self.step])
        limit = max(self.schedule.most_splats(self.step), self.model.count)
        parents = choose_parents(self.model.survey(), recipe, progress, limit, random)
        self.model.resample(parents, recipe.opacity_decay * (1 - progress))
        if self.model.parameters is not self._pipeline.parameters:
            self._record(self._pipeline.pairs)

    def _record(self, pairs: int) -> None:
        self._pipeline = pipeline = Pipeline(self._canvas, self.model.parameters, pairs)
        self.program = self._device.record(
            [
                *pipeline.forward(),
                self._canvas.loss(self._targets.buffer),
                *pipeline.backward_and_update(self.model.moments, self.model.statistics),
                self._canvas.finish_step(self._plan),
            ]
        )
