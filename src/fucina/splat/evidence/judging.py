"""The quality gates of training: whether one set of variants does as well as another."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fucina.device.buffer import Array
from fucina.evidence.gates import Gate, at_most, close, paired_runs, same_bits
from fucina.evidence.variants import Choices, Risk
from fucina.splat.evaluation import over_background, premultiply, psnr
from fucina.splat.evidence.situation import Situation
from fucina.splat.kernels import layout
from fucina.splat.kernels.variants import sums_in_order
from fucina.splat.renderer import Renderer
from fucina.splat.scenes import View, largest_sides, spread
from fucina.splat.scenes.images import read_views
from fucina.splat.splats import Splats
from fucina.splat.training.model import Held

MOST_LOST_DB = 0.05
PAIRS_OF_RUNS = 4
_SCORED_VIEWS = 6
_PICTURE_ERROR, _REFINEMENT_ERROR, _STEP_ERROR = 1e-4, 1e-5, 1e-3
_STEP_ERROR_FROM_ANOTHER_PICTURE = 2e-2
"""L1's gradient is a sign, which rounding turns wherever the render is nearly the photograph."""


class _Results(NamedTuple):
    picture: dict[str, Array]
    step: dict[str, Array]
    refinement: dict[str, Array]


class Judge:
    def __init__(self, situation: Situation, short_run: int) -> None:
        self._situation, self._device = situation, situation.device
        self._short_run = min(short_run, situation.snapshot.settings.steps)
        self._baseline: tuple[Choices, _Results] | None = None

    def gates(self, a: Choices, b: Choices, risk: Risk, seconds: float) -> list[Gate]:
        if risk is Risk.LOWER_PRECISION:
            deadline = time.monotonic() + seconds
            render = self._render(a, b)
            if render.outcome == "failed":
                return [render]
            return [render, self._short_runs(a, b, deadline)]
        if self._baseline is None or self._baseline[0] != a:
            self._baseline = a, self._results(a)
        ours, theirs = self._baseline[1], self._results(b)
        picture = same_bits("one picture", ours.picture, theirs.picture)
        limit = _STEP_ERROR if picture.outcome == "passed" else _STEP_ERROR_FROM_ANOTHER_PICTURE
        if risk is Risk.REORDERED_SUMS:
            return [
                close("one picture", ours.picture, theirs.picture, _PICTURE_ERROR),
                close("one step", ours.step, theirs.step, limit),
                close("one refinement", ours.refinement, theirs.refinement, _REFINEMENT_ERROR),
            ]
        if all(sums_in_order(self._device.backend, choices) for choices in (a, b)):
            step = same_bits("one step", ours.step, theirs.step)
        else:
            step = close("one step, whose atomic sums have no order", ours.step, theirs.step, limit)
        return [picture, step, same_bits("one refinement", ours.refinement, theirs.refinement)]

    @cached_property
    def _calm(self) -> Held:
        """The snapshot with an optimiser that shows a step's gradient, and does not magnify it.

        First moments are zero. Second moments get their mean added, since Adam would turn a new
        splat's rounding errors into whole steps.
        """
        tables = self._situation.snapshot.tables
        moments = np.zeros_like(tables.moments)
        squares = tables.moments[:, layout.SECOND_MOMENTS :]
        moments[:, layout.SECOND_MOMENTS :] = squares + squares.mean(axis=0)
        calm = tables._replace(moments=moments, statistics=np.zeros_like(tables.statistics))
        return Held.of(self._device, calm)

    def _results(self, choices: Choices) -> _Results:
        """The refinement starts from the snapshot too: rounding must not pick other splats."""
        situation, device = self._situation, self._device
        trainer = situation.trainer(choices, held=self._calm)
        trainer.step = first = trainer.schedule.last_stop(trainer.step)
        before = trainer.model.grouped()[0]
        trainer.take_steps(first + 1)
        camera = situation.views[trainer.schedule.views[first]].camera
        camera = camera.shrunk(trainer.schedule.shrink(first))
        image = device.read(trainer.canvas.image)[:, : camera.height, : camera.width]
        parameters, moments, statistics = trainer.model.grouped()
        step = {"scores": statistics[:, layout.SCORE], "extents": statistics[:, layout.EXTENT]}
        step["second moments"] = moments[:, layout.SECOND_MOMENTS :]
        for name, rows in layout.TENSORS.items():
            step[f"the gradient of {name}"] = moments[:, rows]
            step[f"the change of {name}"] = parameters[:, rows] - before[:, rows]

        trainer.model.restore(situation.held)
        trainer.refine()
        parameters, moments, _ = trainer.model.grouped()
        refined = {name: parameters[:, rows] for name, rows in layout.TENSORS.items()}
        return _Results({"the image": image}, step, refined | {"moments": moments})

    @cached_property
    def _scored(self) -> tuple[Sequence[View], list[Array]]:
        """Views that training has not seen, if the scene has any, and their pictures on white."""
        splits = self._situation.scene.splits
        views = spread(splits.get("test") or splits.get("val") or splits["train"], _SCORED_VIEWS)
        return views, [over_background(premultiply(pixels), 1.0) for pixels in read_views(views)]

    def _score(self, splats: Splats, choices: Choices) -> float:
        views, truths = self._scored
        splats = replace(splats, antialiased=self._situation.snapshot.settings.antialias)
        renderer = Renderer(self._device, splats, *largest_sides(views), choices)
        images = (renderer.render(view.camera) for view in views)
        scores = [
            psnr(over_background(image, 1.0), truth) if np.isfinite(image).all() else np.nan
            for image, truth in zip(images, truths, strict=True)
        ]
        return float(np.mean(scores))

    def _render(self, a: Choices, b: Choices) -> Gate:
        splats = self._situation.snapshot.tables.splats()
        before, after = self._score(splats, a), self._score(splats, b)
        unit = f"dB apart: {before:.3f} and {after:.3f} dB on {len(self._scored[0])} views"
        return at_most("the trained scene", abs(after - before), MOST_LOST_DB, unit)

    def _short_runs(self, a: Choices, b: Choices, deadline: float) -> Gate:
        """Both runs of a pair go on from the snapshot with one seed. Each draws its own result."""
        snapshot, scores, pair_seconds = self._situation.snapshot, [], 0.0
        first = min(snapshot.step, snapshot.settings.steps - self._short_run)
        for seed in range(PAIRS_OF_RUNS):
            if (start := time.monotonic()) + pair_seconds >= deadline:
                break
            seeded = replace(snapshot, step=first, settings=replace(snapshot.settings, seed=seed))
            for choices in (a, b):
                trainer = self._situation.trainer(choices, seeded)
                trainer.advance(self._short_run)
                scores.append(self._score(trainer.model.splats(), choices))
            pair_seconds = time.monotonic() - start
        name = f"runs of {self._short_run:,} steps"
        return paired_runs(name, scores[0::2], scores[1::2], MOST_LOST_DB, "dB")
