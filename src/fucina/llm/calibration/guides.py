"""Turns moments into guides for rounding, damped so that they hold for other text too."""

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import NumericalError
from fucina.llm.calibration.moments import Moments
from fucina.llm.quantiser import Guide, Quantiser

# Each column's moment grows by a share of itself, the more the fewer samples there are to a column,
# and by a share of the median one. Undamped, a model fits its calibration text and loses on others.
_OWN, _OWN_BY_SCARCITY, _MEDIAN = 0.1, 0.5, 0.3
_LEAST = 1e-9  # Of the greatest moment, so that the factors stay within float32.
_TRIALS, _PROBES = 9, 12


def guides_from(moments: Moments, quantiser: Quantiser) -> list[Guide | None]:
    """Return a guide for each matrix that any input reached. They take over the moments' memory."""
    guides: list[Guide | None] = []
    for matrix, samples in zip(moments.products, moments.samples, strict=True):
        peak = matrix.diagonal().max()
        if not np.isfinite(peak):
            raise NumericalError(
                "The model's activations on the calibration text hold NaN or infinity. "
                "Its weights may be damaged."
            )
        if peak < np.finfo(np.float32).tiny:
            guides.append(None)
            continue
        matrix /= peak
        own = 1 + _OWN + _OWN_BY_SCARCITY * len(matrix) / float(samples)
        diagonal = matrix.diagonal() * own + (_MEDIAN * np.median(matrix.diagonal()) + _LEAST)
        order = rounding_order(diagonal)
        matrix[:] = quantiser.factor(matrix, diagonal, order)
        guides.append(Guide(matrix.diagonal().copy(), order, matrix, 0.0, _TRIALS, _PROBES))
    return guides


def rounding_order(diagonal: Array) -> Array:
    """Sort columns from quiet to loud, but keep each run of 16, and of 32, together.

    Rounding runs backwards, so the loudest have the most others left to make up for them.
    """
    order: Array = np.arange(len(diagonal), dtype=np.int32)
    for runs, length in ((16, 1), (2, 16), (len(order) // 32, 32)):
        order = order.reshape(-1, runs, length)
        ranks = np.argsort(diagonal[order].sum(axis=-1), axis=-1, kind="stable")
        order = np.take_along_axis(order, ranks[..., None], axis=1).ravel()
    return order
