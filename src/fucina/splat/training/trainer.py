"""Runs a schedule on a device. The host plans many steps, replays them, and only then looks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fucina.device import Buffer, Device, Program
from fucina.device.buffer import Array
from fucina.device.kernel import ContractError
from fucina.evidence.variants import Choices
from fucina.progress import log
from fucina.sizes import format_bytes
from fucina.splat.kernels.adjustment import Exposures, adjusted_loss
from fucina.splat.kernels.canvas import Canvas
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.layout import EXPOSURE, STEP, VISIT
from fucina.splat.kernels.pipeline import Pipeline, room_for_pairs
from fucina.splat.kernels.work import record
from fucina.splat.scenes import Points, View, largest_sides
from fucina.splat.training.model import Held, Model, Tables
from fucina.splat.training.recipe import Recipe, Schedule, Settings
from fucina.splat.training.refinement import choose_parents
from fucina.splat.training.start import initial_splats, scene_size, warn_of_awkward_units
from fucina.splat.training.targets import TargetPool

_PLANNED_STEPS = 256
_GROWTH_SHARE = 0.7
"""Of the free memory, for larger buffers. The rest is for more pairs, and for saving the splats."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A run between two steps. Its random choices follow from the seed and the step."""

    settings: Settings
    recipe: Recipe
    scene_size: float
    step: int
    tables: Tables
    exposures: Array | None = None
    """An `EXPOSURE` for each view, once a run that fits them has begun."""

    @classmethod
    def at_start(cls, views: Sequence[View], points: Points, settings: Settings) -> "Snapshot":
        recipe, cameras = Recipe(), [view.camera for view in views]
        warn_of_awkward_units(cameras)
        splats = initial_splats(views, points, settings, recipe)
        return cls(settings, recipe, scene_size(splats.means, cameras), 0, Tables.untrained(splats))


class Trainer:
    """Goes on from a snapshot.

    `pairs` and `targets` change how much memory it starts with, and none of its results.
    `held` is the snapshot's tables, where they are on the device already.
    """

    program: Program
    """One whole step. A replay from outside, as for a profile, repeats one of the latest steps."""

    def __init__(
        self,
        device: Device,
        views: Sequence[View],
        snapshot: Snapshot,
        choices: Choices | None = None,
        pairs: int = 1 << 20,
        targets: TargetPool | None = None,
        held: Held | None = None,
    ) -> None:
        cameras = [view.camera for view in views]
        self.schedule = Schedule(snapshot.settings, snapshot.recipe, cameras, snapshot.scene_size)
        self.step = snapshot.step
        self.loss = float("nan")
        """That of the latest step."""
        self._device = device
        self._launcher = launcher = Launcher(device.backend, choices, snapshot.settings.antialias)
        self.canvas = Canvas(device, launcher, *largest_sides(views))
        resident = launcher.choices["targets"] == "resident"
        self.targets = targets or TargetPool(device, views, resident)
        self._plan = device.allocate((_PLANNED_STEPS,), STEP)
        self._exposures = None
        if snapshot.settings.exposure:
            known = (
                np.zeros(len(views), EXPOSURE) if snapshot.exposures is None else snapshot.exposures
            )
            visits = device.allocate((_PLANNED_STEPS,), VISIT)
            self._exposures = Exposures(device.upload(known), visits)
        self._memory_is_full = False
        self.model = Model(device, self.canvas, held or snapshot.tables)
        self._record(pairs)

    def require_edits_used(self) -> None:
        launches = (*self.program.launches, *self.model.launches())
        self._launcher.choices.require_kernels({launch.kernel.name for launch in launches})

    @property
    def finished(self) -> bool:
        return self.step == self.schedule.settings.steps

    def snapshot(self) -> Snapshot:
        run = self.schedule
        exposures = self._device.read(self._exposures.exposures) if self._exposures else None
        tables = self.model.tables()
        return Snapshot(run.settings, run.recipe, run.scene_size, self.step, tables, exposures)

    def advance(self, steps: int) -> None:
        """Take so many steps, or those that are left. How a run is cut up changes nothing."""
        end = min(self.step + steps, self.schedule.settings.steps)
        most = _PLANNED_STEPS if self.targets.holds_all else max(self.targets.ahead, 1)
        while self.step < end:
            stop = min(end, self.schedule.next_stop(self.step), self.step + most)
            self.take_steps(stop)
            if self.schedule.refines_after(stop):
                self.refine()

    def take_steps(self, stop: int) -> None:
        """Go on to `stop` by one plan, which must not pass the schedule's next stop."""
        with self._device.section("planning"):
            plan = self.schedule.plan(self.step, stop)
        slots = self.fetch_targets(stop)
        upcoming = enumerate(self.schedule.views[stop : stop + self.targets.ahead].tolist(), stop)
        self.targets.read_ahead([(view, self.schedule.shrink(step)) for step, view in upcoming])
        self._replay(plan, slots)
        self.step = stop

    def fetch_targets(self, stop: int) -> list[int]:
        """Return the pool's slots for the steps from this one to `stop`, reading what it lacks."""
        wanted = self.schedule.views[self.step : stop].tolist()
        with self._device.section("reading photographs"):
            return self.targets.fetch(wanted, self.schedule.shrink(self.step))

    def _replay(self, plan: Array, slots: list[int]) -> None:
        """Run a plan's steps. After an overflow, make room and run those that were not counted."""
        device, canvas, resident = self._device, self.canvas, self.targets.resident
        plan["target"] = slots if resident else 0
        last, stop = plan[-1], self.step + len(plan)
        while len(plan):
            # The plan repeats to the end of its buffer, so that a further replay is a real step.
            repeated = np.arange(_PLANNED_STEPS) % len(plan)
            device.write(self._plan, plan[repeated])
            device.write(canvas.step, plan[:1])
            if self._exposures:
                visits = self.schedule.visits(stop - len(plan), stop)
                device.write(self._exposures.visits, visits[repeated])
            for count in ("steps", "overflow"):
                device.write(canvas.count(count), np.zeros(1, np.int32))
            for slot in slots:
                if not resident:
                    self.targets.upload(slot)
                self.program.replay()
            state = device.read(canvas.state)[0]
            plan, slots = plan[state["steps"] :], slots[state["steps"] :]
            if state["overflow"]:
                self._record(room_for_pairs(int(state["pairs_needed"]), device, self._launcher))
            elif len(plan):
                raise ContractError("finish_step did not count every step")
        self.loss = self._loss_of(last)

    def _loss_of(self, step: Array) -> float:
        """Weigh the errors that the latest step left on the canvas."""
        errors = self._device.read(self.canvas.errors).sum(axis=0, dtype=np.float64)
        of_colours = errors[:3].sum(axis=0) @ (step["l1_weight"], step["ssim_weight"])
        return float(of_colours + errors[3, 0] * step["alpha_weight"])

    def refine(self) -> None:
        """Prune, split and fade, as after this step."""
        settings, recipe = self.schedule.settings, self.schedule.recipe
        progress = self.step / settings.steps
        survey = self.model.survey()

        def parents_within(limit: int) -> Array:
            random = np.random.default_rng([settings.seed, 2, self.step])
            with self._device.section("refinement"):
                return choose_parents(survey, recipe, progress, limit, random)

        allowed = min(self.schedule.most_splats(self.step), self.model.most_splats)
        parents = parents_within(max(allowed, self.model.count))
        if len(parents) > self.model.capacity and not self._may_grow_to(len(parents)):
            parents = parents_within(self.model.capacity)
        if len(parents) == self.model.most_splats and not self._memory_is_full:
            self._memory_is_full = True
            log.warning(
                "Growth stops at %s splats, which fill the largest buffer of %s. Training goes on.",
                *(f"{len(parents):,}", self._device.name),
            )
        pairs, grows = self._pipeline.pairs, len(parents) > self.model.capacity
        if grows:
            del self._pipeline, self.program  # Frees their buffers before larger ones are taken.
        self.model.resample(parents, recipe.opacity_decay * (1 - progress))
        if grows:
            self._record(pairs)
        if self._exposures:
            self._centre_exposures(self._exposures.exposures)

    def _may_grow_to(self, splats: int) -> bool:
        """Tell whether memory holds larger buffers. The first refusal stands for the whole run."""
        if not self._memory_is_full:
            needed = self.model.bytes_to_grow(splats, self._pipeline.bytes_per_splat)
            if needed > _GROWTH_SHARE * (free := self._device.free_bytes()):
                self._memory_is_full = True
                log.warning(
                    "Growth stops at %s splats: more would take %s of the %s of memory that is "
                    "free. Training goes on. A smaller --image-cache would leave more room.",
                    *(f"{self.model.capacity:,}", format_bytes(needed), format_bytes(free)),
                )
        return not self._memory_is_full

    def _centre_exposures(self, buffer: Buffer) -> None:
        """Keep the splats at the photographs' mean exposure, from which both could drift."""
        exposures = self._device.read(buffer)
        exposures["log_gains"] -= exposures["log_gains"].mean(axis=0)
        self._device.write(buffer, exposures)

    def _record(self, pairs: int) -> None:
        self._pipeline = pipeline = Pipeline(self.canvas, self.model.parameters, pairs)
        targets = self.targets
        self.program = record(
            self._device,
            self._launcher.choices,
            [
                *pipeline.forward(),
                *adjusted_loss(self.canvas, targets.buffer, targets.masks, self._exposures),
                *pipeline.backward_and_update(self.model.moments, self.model.statistics),
                self.canvas.finish_step(self._plan),
            ],
        )
