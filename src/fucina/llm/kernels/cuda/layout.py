"""The packed layout of matrices, which serves one token and many alike. `strips.h` reads it.

A matrix is a sequence of tiles of 16 rows, and a tile a sequence of strips of 128 columns; its last
strip may be narrower. A slot is two neighbouring rows at 32 columns. A strip is a few planes, each
with one element for every slot, so that a warp reads a plane in one piece:

- vectors of 16 bytes: the two rows' floats, or the low eight, four or two bits of their codes;
- the remaining bits of their codes;
- their scales and minimums or, where a block has 256 columns, their factors.

Each four columns' codes are in the order 0, 2, 1, 3. The halves that 256 columns share follow the
tile's last strip. `tables.h` reads, and describes, the codes that name entries of a table.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np

from fucina.device.buffer import Array, ceil_div
from fucina.device.kernel import Constant
from fucina.llm.formats import Format
from fucina.llm.kernels.blocks import (
    CODINGS,
    Coding,
    Fields,
    factors_by_run,
    gather_bits,
    grid,
    split_blocks,
)

TILE_ROWS = 16
GROUP = 32
STRIP_COLUMNS = 128

_PAIRS = TILE_ROWS // 2
_QUARTERS = STRIP_COLUMNS // GROUP
_OCTET_ORDER = [0, 2, 1, 3, 4, 6, 5, 7]


def format_type(weight_format: Format) -> str:
    """Return the C++ type that reads a slot."""
    if not weight_format.quantised:
        return f"Floating<{weight_format.name}>"
    coding = CODINGS[weight_format.name]
    two_levels = weight_format.block_size > GROUP
    if coding.on_grid:
        magnitudes = np.unique(grid())
        return f"OnGrid<{_as_codes(magnitudes)}, {_as_codes(-magnitudes)}>"
    if coding.levels:
        steps = "POWER" if coding.power_of_two else "FACTORED" if two_levels else "HALF"
        first, last = _as_codes(coding.levels[:8]), _as_codes(coding.levels[8:])
        return f"Levelled<{first}, {last}, {steps}_STEPS>"
    arguments = coding.bits, coding.zero, coding.has_minimum, coding.group, two_levels
    return f"Quantised<{', '.join(str(int(argument)) for argument in arguments)}>"


def tables(formats: Iterable[Format]) -> dict[str, Constant]:
    """Return the constants that a kernel needs to read these formats, besides their types."""
    on_grid = any(each.quantised and CODINGS[each.name].on_grid for each in formats)
    return {"GRID_POINTS": _grid_points()} if on_grid else {}


@cache
def _grid_points() -> str:
    ranks = np.searchsorted(np.unique(grid()), grid()).astype(np.uint8)
    return ", ".join(f"{point:#x}" for point in _nibbles(ranks).view(np.uint32).ravel())


def _as_codes(levels: Iterable[int]) -> str:
    """Return a C number with a byte for each level, the first lowest."""
    return f"{int.from_bytes(bytes(int(level) + 128 for level in levels), 'little'):#x}u"


def packed_bytes(weight_format: Format, rows: int, columns: int) -> int:
    blocks = ceil_div(columns, max(weight_format.block_size, GROUP))
    return ceil_div(rows, TILE_ROWS) * blocks * _narrowest_tile_bytes(weight_format)


@cache
def _narrowest_tile_bytes(weight_format: Format) -> int:
    """It may be more than in the file, since six-bit factors become bytes."""
    row_bytes = weight_format.row_bytes(max(weight_format.block_size, GROUP))
    return pack(weight_format, np.zeros((TILE_ROWS, row_bytes), np.uint8)).nbytes


def pack(weight_format: Format, blocks: Array) -> Array:
    group_bytes = weight_format.row_bytes(GROUP) or 1
    padding = [(0, -len(blocks) % TILE_ROWS), (0, -blocks.shape[1] % group_bytes)]
    if any(after for _, after in padding):
        blocks = np.pad(blocks, padding)
    if not weight_format.quantised:
        return _strips(_vectors(blocks.reshape(len(blocks), -1, group_bytes))).ravel()

    fields, coding = split_blocks(weight_format, blocks), CODINGS[weight_format.name]
    scales = [part[..., None] for part in (fields.scales, fields.minimums) if part is not None]
    paired_scales = np.concatenate([_paired(part) for part in scales], axis=-1)
    if fields.group_scales is None:
        return _strips([*_code_planes(fields.codes, coding), paired_scales]).ravel()
    if coding.on_grid:
        strips = _strips(_vectors(_grid_words(fields)))
    else:
        strips = _strips(
            [*_code_planes(fields.codes, coding), _paired(factors_by_run(fields, coding, GROUP))]
        )
    shared = paired_scales.swapaxes(1, 2).reshape(len(strips), -1)
    return np.concatenate([strips, shared], axis=1).ravel()


def _code_planes(codes: Array, coding: Coding) -> list[Array]:
    groups = codes.reshape(len(codes), -1, GROUP)
    if coding.levels:
        return _vectors(_nibbles(groups))
    words = groups.view(np.uint32)  # Four columns in each.
    low_bits = 1 << coding.bits.bit_length() - 1
    planes = _vectors(_swap_middle_bytes(gather_bits(words, low_bits)))
    if high_bits := coding.bits - low_bits:
        planes.append(_paired(_swap_middle_bytes(gather_bits(words >> low_bits, high_bits))))
    return planes


def _nibbles(codes: Array) -> Array:
    """Put each two codes in a byte, so that four columns' are in 16 neighbouring bits."""
    swapped = _swap_middle_bytes(codes.view(np.uint32)).view(np.uint16)
    pairs: Array = (swapped | swapped >> 4).astype(np.uint8)
    return pairs


def _grid_words(fields: Fields) -> Array:
    """Return two words for each group: its four points, and their signs with its factor."""
    assert fields.signs is not None
    assert fields.group_scales is not None
    by_group = len(fields.codes), -1, 4
    bits = np.arange(256, dtype=np.uint32)[:, None] >> np.array(_OCTET_ORDER[:7], np.uint32) & 1
    spread = (bits << np.arange(0, 28, 4, dtype=np.uint32)).sum(axis=1, dtype=np.uint32)
    octets = spread[fields.signs.reshape(by_group)]
    signs = fields.group_scales.reshape(by_group[:2]).astype(np.uint32) >> 1 << 28
    for octet in range(4):
        signs |= octets[..., octet] << octet
    return np.stack([fields.codes.reshape(by_group).view(np.uint32)[..., 0], signs], axis=-1)


def _swap_middle_bytes(words: Array) -> Array:
    """Put neighbouring columns 16 bits apart, where one mask turns both into halves."""
    difference = (words ^ words >> 8) & np.uint32(0xFF00)
    swapped: Array = words ^ difference * np.uint32(0x101)
    return swapped


def _paired(field: Array) -> Array:
    """Turn `[rows, groups, any]` into bytes `[tiles, pairs, groups, both rows' bytes]`."""
    rows = _as_items(field).reshape(-1, _PAIRS, 2, field.shape[1])
    return np.ascontiguousarray(rows.swapaxes(2, 3)).view(np.uint8)


def _vectors(field: Array) -> list[Array]:
    slots = _paired(field)
    return np.split(slots, slots.shape[-1] // 16, axis=-1)


def _strips(planes: list[Array]) -> Array:
    """Lay planes `[tiles, pairs, groups, bytes]` out strip by strip, as `[tiles, bytes]`."""
    tiles, _, groups, _ = planes[0].shape
    whole = groups - groups % _QUARTERS
    parts = []
    for first, end in (0, whole), (whole, groups):
        if strips := ceil_div(end - first, _QUARTERS):
            slots = [_as_items(plane[:, :, first:end]) for plane in planes]
            by_strip = [part.reshape(tiles, _PAIRS, strips, -1).swapaxes(1, 2) for part in slots]
            flat = [part.copy().reshape(tiles, strips, -1).view(np.uint8) for part in by_strip]
            parts.append(np.concatenate(flat, axis=-1).reshape(tiles, -1))
    return np.concatenate(parts, axis=1)


def _as_items(array: Array) -> Array:
    """Make the last dimension one opaque item, which NumPy moves far faster than its bytes."""
    return array.view(f"V{array.shape[-1] * array.itemsize}")[..., 0]
