"""What the compact formats share: their limit on size, and ways to put values in few bits."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fucina.device.buffer import Array
from fucina.device.host import available_memory
from fucina.errors import CapacityError, FormatError
from fucina.sizes import format_bytes
from fucina.splat import morton
from fucina.splat.splats import Splats, unit_vectors

MAX_PACKED_SPLATS = 2**26
"""A few bytes of a compressed file can unpack to any number of splats."""
LOG_SCALE_LIMIT = 20.0
"""Where a format spreads its codes over the range of the log scales, they are held within this."""
QUAT_LIMIT = 0.5**0.5
"""No component of a unit quaternion but the largest is larger."""

_OTHERS = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])
_SUREST_ALPHA = 1e-6


def require_count(path: Path, count: int, harmonics: int) -> None:
    """Refuse a header's count before anything is unpacked."""
    if not 0 <= count <= MAX_PACKED_SPLATS:
        raise FormatError(
            f"{path} claims {count:,} splats, and the limit is {MAX_PACKED_SPLATS:,}."
        )
    needed = 2 * 4 * count * (11 + 3 * harmonics)  # The floats, and a copy while they are made.
    if needed > (free := available_memory()):
        raise CapacityError(
            f"The {count:,} splats of {path} need {format_bytes(needed)} of memory, and "
            f"{format_bytes(free)} is free."
        )


def to_codes(values: Array, low: ArrayLike, high: ArrayLike, top: ArrayLike) -> Array:
    """Map `low` to 0 and `high` to `top`, and round to the nearest of those whole numbers."""
    span = np.subtract(high, low, dtype=np.float64)
    shares = np.subtract(values, low, dtype=np.float64) / np.where(span > 0, span, 1)
    codes: Array = np.rint(shares.clip(0, 1) * top).astype(np.uint32)
    return codes


def from_codes(codes: Array, low: ArrayLike, high: ArrayLike, top: ArrayLike) -> Array:
    values: Array = np.add(low, codes / np.asarray(top) * np.subtract(high, low, dtype=np.float64))
    return values


def join_bits(fields: Array, widths: tuple[int, ...]) -> Array:
    """Put the columns of [N, len(widths)] into one uint32 each, the first in its highest bits."""
    words: Array = np.bitwise_or.reduce(fields.astype(np.uint32) << _shifts(widths), axis=1)
    return words


def split_bits(words: Array, widths: tuple[int, ...]) -> Array:
    fields: Array = (words[:, None] >> _shifts(widths)) & tops(widths)
    return fields


def tops(widths: tuple[int, ...]) -> Array:
    """Return the largest code of each field."""
    return np.array([2**width - 1 for width in widths], np.uint32)


def _shifts(widths: tuple[int, ...]) -> Array:
    return np.array(sum(widths) - np.cumsum(widths), np.uint32)


def alpha_bytes(logits: Array) -> Array:
    """tanh(x / 2) is the sigmoid stretched to run from −1 to 1, and never overflows."""
    return to_codes(np.tanh(logits / 2), -1, 1, 255).astype(np.uint8)


def logits_of(alphas: Array) -> Array:
    """Opacities of 0 and 1 get finite logits."""
    held = alphas.clip(_SUREST_ALPHA, 1 - _SUREST_ALPHA)
    logits: Array = np.log(held / (1 - held))
    return logits


def unit_quats(quats: Array) -> Array:
    """A quaternion of no length becomes no rotation."""
    units = unit_vectors(quats.astype(np.float64))
    return np.where(units.any(axis=1, keepdims=True), units, (1, 0, 0, 0))


def smallest_three(units: Array) -> tuple[Array, Array]:
    """Return which component of each quaternion is largest, and the others once it is positive."""
    largest = np.abs(units).argmax(axis=1)
    signs = np.sign(np.take_along_axis(units, largest[:, None], axis=1))
    return largest, signs * np.take_along_axis(units, _OTHERS[largest], axis=1)


def from_smallest_three(largest: Array, others: Array) -> Array:
    rest = np.sqrt((1 - np.square(others).sum(axis=1, keepdims=True)).clip(0))
    quats: Array = rest.repeat(4, axis=1)
    np.put_along_axis(quats, _OTHERS[largest], others, axis=1)
    return quats


def in_morton_order(splats: Splats) -> Splats:
    """Splats that are near each other are alike, so a run of them packs well."""
    if not len(splats):
        return splats
    low = splats.means.min(axis=0).astype(np.float64)
    side = (splats.means.max(axis=0) - low).max()
    cells = to_codes(splats.means, low, low + side, 2**morton.BITS - 1)
    return splats.select(morton.morton_order(cells))
