"""What a format's grids can be, and which of them the search tries.

A trial or a probe is a pair of levels: those at which the two ends of a group's range come to lie.
Without offsets, the range runs from zero to the weight of the greatest magnitude.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product

import numpy as np

from fucina.device.buffer import Array
from fucina.device.kernel import Constant
from fucina.llm.formats import FORMATS, Q8_0, Format
from fucina.llm.kernels.blocks import CODINGS

_FACTORS = {
    "Q2_K": (0, 15),
    "Q3_K": (-32, 31),
    "Q4_K": (0, 63),
    "Q5_K": (0, 63),
    "Q6_K": (-128, 127),
    "IQ4_XS": (-32, 31),
}
"""The range of a group's factors, in the formats whose groups nest in blocks."""

SEARCHED = tuple(
    FORMATS[name] for name in (*_FACTORS, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "Q8_0")
)
"""The formats that the quantiser writes."""


@dataclass(frozen=True)
class Search:
    trials: Array  # float32 [any, 2]: each is refitted by least squares, and the best one is kept
    probes: Array  # float32 [any, 2]: these compete with that one as they are, feedback and all


def constants(format: Format) -> dict[str, Constant]:
    coding = CODINGS[format.name]
    lowest, highest = _levels(format)
    factors = _FACTORS.get(format.name, (1, 1))
    midpoints = [lowest, *((a + b) / 2 for a, b in pairwise(coding.levels))]
    return {
        "BLOCK": format.block_size,
        "GROUP": coding.group,
        "LOWEST": lowest,
        "HIGHEST": highest,
        "ZERO": coding.zero,
        "OFFSET": coding.has_minimum,
        "NESTED": format.name in _FACTORS,
        "LOWEST_FACTOR": factors[0],
        "HIGHEST_FACTOR": factors[1],
        "TABLE": bool(coding.levels),
        "TABLE_LEVELS": ", ".join(map(str, coding.levels)),
        "TABLE_MIDPOINTS": ", ".join(map(str, midpoints)),
    }


@cache
def search(format: Format, trials: int, probes: int) -> Search:
    """Return a search of about so many trials and probes. The first trial clips nothing."""
    return Search(_pairs(format, trials), _pairs(format, probes))


def _levels(format: Format) -> tuple[int, int]:
    coding = CODINGS[format.name]
    if coding.levels:
        return coding.levels[0], coding.levels[-1]
    # Some of llama.cpp's kernels negate a code of Q8_0, so -128 stays unused.
    return -coding.zero + (format == Q8_0), 2**coding.bits - 1 - coding.zero


def _pairs(format: Format, count: int) -> Array:
    """Move the range's ends by up to about one step of the grid, inward and outward."""
    coding = CODINGS[format.name]
    lowest, highest = _levels(format)
    if coding.has_minimum:
        shifts = np.linspace(-0.45, 0.6, round(count**0.5))
        pairs = [
            (lowest, highest),
            *((lowest - a, highest + b) for a, b in product(shifts, shifts)),
        ]
    else:
        step = 22 if coding.levels else 1  # A table's levels lie about so far apart at its ends.
        inward = 1.2 if coding.bits < 5 else 2.5
        near = np.linspace(-inward, 0.8, count * 3 // 4) * step
        far = np.linspace(-0.6, 0.6, count // 4) * step
        pairs = [(0, end) for end in (lowest, *(lowest - near), *(highest + far))]
    return np.array(pairs[: count + 1 if count > 1 else count], np.float32).reshape(-1, 2)
