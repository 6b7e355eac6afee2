"""What steers the rounding of a matrix."""

from dataclasses import dataclass

import numpy as np

from fucina.device.buffer import Array

_EMPHASIS = 1.0


@dataclass(frozen=True)
class Guide:
    """What is known of a matrix's inputs, and how hard to search.

    `importance` weighs each column's squared error. With a `triangle`, from `Quantiser.factor`,
    errors are fed back, and both go by `order`. `emphasis` makes large weights count for more.
    """

    importance: Array | None = None
    order: Array | None = None
    triangle: Array | None = None
    emphasis: float = 0.0
    trials: int = 16
    probes: int = 0


def guide_by_squares(squares: Array | None) -> Guide:
    """Return the guide for inputs of these mean squares, if anything is known of them."""
    if squares is None or not squares.any():
        return Guide(emphasis=_EMPHASIS)
    relative = squares / squares.max()
    return Guide((relative + 0.1 * np.median(relative) + 1e-12).astype(np.float32))
