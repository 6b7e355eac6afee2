"""What each step of a run does, as a function of its settings alone. No device is involved."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fucina.device.buffer import Array, ceil_div
from fucina.splat.arguments import as_switch, as_whole
from fucina.splat.camera import Camera
from fucina.splat.kernels.layout import VISIT, camera_step
from fucina.splat.splats import MAX_SPLATS

FULL_RUN = 30_000
MAX_STEPS = 10_000_000


@dataclass(frozen=True)
class Settings:
    """What a user chooses. Checkpoints store these fields by name."""

    steps: int = FULL_RUN
    max_splats: int | None = None
    """By default, `Recipe.budget` decides."""
    seed: int = 0
    exposure: bool = False
    """Whether each photograph has a gain of its own for each colour."""
    antialias: bool = False

    def __post_init__(self) -> None:
        settle = partial(object.__setattr__, self)
        settle("steps", as_whole("steps", self.steps, 1, MAX_STEPS))
        if self.max_splats is not None:
            settle("max_splats", as_whole("max_splats", self.max_splats, 1, MAX_SPLATS))
        settle("seed", as_whole("seed", self.seed, 0, 2**63 - 1))
        settle("exposure", as_switch("exposure", self.exposure))
        settle("antialias", as_switch("antialias", self.antialias))


@dataclass(frozen=True)
class Recipe:
    """One recipe for every scene. Checkpoints store these fields by name."""

    random_splats: int = 30_000
    """How many a scene without points starts from."""
    start_opacity: float = 0.3

    ssim_weight: float = 0.2
    alpha_weight: float = 0.1

    mean_rate: float = 5e-5
    """In units of the scene's size."""
    last_mean_rate: float = 4e-7
    scale_rate: float = 5e-3
    quat_rate: float = 2e-3
    opacity_rate: float = 0.012
    colour_rate: float = 2e-3
    harmonics_rate: float = 2e-4
    exposure_rates: tuple[float, float] = (0.05, 0.003)
    """Of the logarithms of a photograph's gains, at the first step and the last."""
    haste: float = 0.6
    """A run shorter than the full one starts at rates higher by their ratio to this power."""
    cooldown: float = 0.3
    """Over this last share of a run, all rates but the means' fall in a line to nothing."""
    noise: float = 50.0
    """How far a transparent splat is shaken in a step, in units of the means' rate."""

    coarse_phases: tuple[tuple[int, float, int], ...] = ((4, 0.1, 500), (2, 0.4, 2000))
    """Images are shrunk by a factor until a share of the run, or a step, whichever is first."""
    least_side: int = 100
    """They are not shrunk to a long side under this."""

    refinements: int = 50
    refine_interval: tuple[int, int] = (25, 200)
    """The least and the most steps from one refinement to the next."""
    refine_until: float = 0.95
    grow_until: float = 0.7
    grow_score: float = 0.0015
    grow_share: float = 0.25
    """This share of the splats whose score passes `grow_score` is split."""
    largest_extent: float = 0.5
    """Splats that span more of an image are split."""
    opacity_decay: float = 0.004
    """Each refinement takes this off every opacity, times the share of the run that is left."""
    ramp: float = 0.5
    """The limit on splats opens in a line over this first share of a run."""
    pixels_per_splat: int = 150
    budget_range: tuple[int, int] = (20_000, 5_000_000)

    def budget(self, settings: Settings, cameras: Sequence[Camera]) -> int:
        """Return the most splats: by default, what the photographs and the steps can determine."""
        if settings.max_splats is not None:
            return settings.max_splats
        pixels = sum(camera.width * camera.height for camera in cameras)
        splats = pixels / self.pixels_per_splat * min(settings.steps / FULL_RUN, 1) ** 0.6
        return int(np.clip(splats, *self.budget_range))


class Schedule:
    """A run's steps. At a stop between two of them, the host refines or changes the resolution."""

    def __init__(
        self, settings: Settings, recipe: Recipe, cameras: Sequence[Camera], scene_size: float
    ) -> None:
        self.settings, self.recipe, self.scene_size = settings, recipe, scene_size
        self._cameras = cameras
        self._budget = recipe.budget(settings, cameras)
        self._camera_steps: dict[float, Array] = {}
        steps = settings.steps
        random = np.random.default_rng([settings.seed, 0])
        epochs = np.tile(np.arange(len(cameras)), (ceil_div(steps, len(cameras)), 1))
        self.views: Array = random.permuted(epochs, axis=1).reshape(-1)[:steps]
        """The view of each step: each epoch shows every view once."""
        self._backgrounds = random.random((steps, 3), np.float32)
        self._seeds = random.integers(2**32, size=steps, dtype=np.uint32)
        self._interval = int(np.clip(steps // recipe.refinements, *recipe.refine_interval))
        most_shrink = max(max(c.width, c.height) for c in cameras) / recipe.least_side
        self._phases = [
            (factor, min(int(share * steps), last))
            for factor, share, last in recipe.coarse_phases
            if factor <= most_shrink
        ]

    def shrink(self, step: int) -> int:
        """Return the factor by which this step's image is smaller than its view."""
        return next((factor for factor, end in self._phases if step < end), 1)

    def refines_after(self, steps_done: int) -> bool:
        last = self.recipe.refine_until * self.settings.steps
        return steps_done % self._interval == 0 and steps_done <= last

    def most_splats(self, step: int) -> int:
        """Return the limit after a step. Room is kept back for detail that shows only later."""
        opened = min(0.2 + 0.8 * step / (self.recipe.ramp * self.settings.steps), 1)
        return round(opened * self._budget)

    def last_stop(self, step: int) -> int:
        """Return the latest step, up to this one, before which the host had something to do."""
        return max([step - step % self._interval, *(end for _, end in self._phases if end <= step)])

    def next_stop(self, step: int) -> int:
        """Return the first step after this one before which the host has something to do."""
        ends = [end for _, end in self._phases if end > step]
        return min(self.settings.steps, step - step % self._interval + self._interval, *ends)

    def plan(self, first: int, end: int) -> Array:
        """Return the `STEP` records of steps between two stops, all but their `target`."""
        recipe, factor = self.recipe, self.shrink(first)
        if factor not in self._camera_steps:
            shrunk = [camera_step(camera.shrunk(factor)) for camera in self._cameras]
            self._camera_steps[factor] = np.concatenate(shrunk, dtype=shrunk[0].dtype)
        plan: Array = self._camera_steps[factor][self.views[first:end]]
        pixels = plan["width"] * plan["height"].astype(np.float64)
        plan["l1_weight"] = (1 - recipe.ssim_weight) / (3 * pixels)
        plan["ssim_weight"] = recipe.ssim_weight / (3 * pixels)
        plan["alpha_weight"] = recipe.alpha_weight / pixels
        plan["background"] = self._backgrounds[first:end]
        plan["seed"] = self._seeds[first:end]

        steps = np.arange(first, end)
        progress = steps / self.settings.steps
        plan["scores"] = progress < recipe.grow_until
        haste = min(max(FULL_RUN / self.settings.steps, 1), 100) ** recipe.haste
        hurry = haste ** (1 - progress)
        slowing = (recipe.last_mean_rate / recipe.mean_rate) ** progress
        plan["mean_rate"] = recipe.mean_rate * self.scene_size * haste * slowing
        cooling = np.minimum((1 - progress) / recipe.cooldown, 1)
        for name in ("scale_rate", "quat_rate", "opacity_rate", "colour_rate", "harmonics_rate"):
            plan[name] = getattr(recipe, name) * hurry * cooling
        plan["noise"] = recipe.noise * plan["mean_rate"]
        plan["unbias_first"] = 1 / (1 - 0.9 ** (steps + 1))
        plan["unbias_second"] = 1 / (1 - 0.999 ** (steps + 1))
        return plan

    def visits(self, first: int, end: int) -> Array:
        """Return the `VISIT` records of the same steps."""
        steps, (early, late) = np.arange(first, end), self.recipe.exposure_rates
        visits = np.zeros(len(steps), VISIT)
        visits["view"] = self.views[first:end]
        visits["rate"] = early * (late / early) ** (steps / self.settings.steps)
        visits["unbias"] = 1 / (1 - 0.9 ** (steps // len(self._cameras) + 1))
        return visits
