"""Which splats to prune and which to split. No device is involved."""

from typing import NamedTuple

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import NumericalError
from fucina.splat.training.recipe import Recipe

LEAST_OPACITY = 1 / 255


class Survey(NamedTuple):
    """A number for each splat. The last two are the largest since the last refinement."""

    opacities: Array
    scores: Array
    """How hard the pixels of one view pulled at its centre, in whatever directions."""
    extents: Array
    """Its size as a share of the image; zero if it showed in no view."""


def choose_parents(
    survey: Survey, recipe: Recipe, progress: float, max_splats: int, random: np.random.Generator
) -> Array:
    """Return the old splat that each new one comes from: one that is listed twice is split.

    Children take their parent's place, so splats that are neighbours in space stay so in memory.
    """
    alive = survey.opacities >= LEAST_OPACITY
    survivors = int(np.count_nonzero(alive))
    if not survivors:
        raise NumericalError(
            "Every splat has become transparent or not finite. Do the poses fit the images, and "
            "do the images show anything?"
        )
    splits = np.zeros(len(alive), bool)
    room = max_splats - survivors

    def split(candidates: Array, weights: Array, count: int) -> None:
        nonlocal room
        if (count := min(count, room)) > 0:
            chosen = _draw(np.flatnonzero(candidates & ~splits), weights, count, random)
            splits[chosen] = True
            room -= len(chosen)

    split(alive & (survey.extents > recipe.largest_extent), survey.extents, room)
    if progress < recipe.grow_until:
        strained = alive & (survey.scores > recipe.grow_score)
        split(strained, survey.scores, round(recipe.grow_share * np.count_nonzero(strained)))
    unreplaced = len(alive) - survivors - int(np.count_nonzero(splits))
    split(alive & (survey.extents > 0), survey.opacities, unreplaced)
    return np.repeat(np.arange(len(alive), dtype=np.int32), alive + splits.astype(np.intp))


def faded_logits(logits: Array, parents: Array, decay: float) -> Array:
    """Return the new splats' opacity logits, as the kernel that resamples would fade them."""
    clear = 0.5 - 0.5 * np.tanh(logits.astype(np.float64) / 2)  # 1 − opacity
    clear[np.bincount(parents, minlength=len(logits)) > 1] **= 0.5**0.5
    faded = clear[parents] + decay + 1e-30
    result: Array = np.log(np.maximum(1 - faded, 1e-6) / faded).astype(np.float32)
    return result


def _draw(candidates: Array, weights: Array, count: int, random: np.random.Generator) -> Array:
    """Draw by weight without replacement: the first arrivals of a race at those speeds."""
    if count >= len(candidates):
        return candidates
    arrivals = random.standard_exponential(len(candidates), np.float32) / weights[candidates]
    return candidates[np.argpartition(arrivals, count)[:count]]
