"""How fast each pair of a rotary head turns."""

import math
from collections.abc import Callable

import numpy as np

from fucina.device.buffer import Array
from fucina.llm.compiler.graph import Rope, Vector, Yarn


def frequencies(rope: Rope, context: int, read: Callable[[Vector], Array]) -> Array:
    """Return radians for each position, in a model that is loaded for `context` of them."""
    plain = rope.base ** (-np.arange(0, rope.size, 2) / rope.size)
    speeds: Array = plain / rope.scale
    if rope.yarn:
        speeds += (plain - speeds) * (1 - _ramp(rope, rope.yarn))
    long = rope.long_divisors if context > rope.original_context else None
    if divisors := long or rope.divisors:
        with np.errstate(all="ignore"):  # A damaged divisor shows in the logits, as an error.
            speeds /= read(divisors)
    return speeds


def _ramp(rope: Rope, yarn: Yarn) -> Array:
    def pair_making(turns: float) -> float:
        return rope.size / 2 * math.log(rope.original_context / (2 * math.pi * turns), rope.base)

    first, last = pair_making(yarn.fast), pair_making(yarn.slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.size - 1)
    ramp: Array = np.clip((np.arange(rope.size // 2) - first) / (last - first or 0.001), 0, 1)
    return ramp
