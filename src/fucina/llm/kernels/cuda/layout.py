"""The packed layout of matrices, which serves one token and many alike. `strips.h` reads it.

A matrix is a sequence of tiles of 16 rows, and a tile a sequence of strips of 128 columns; its last
strip may be narrower. A slot is two neighbouring rows at 32 columns. A strip is a few planes, each
with one element for every slot, so that a warp reads a plane in one piece:

- vectors of 16 bytes: the two rows' floats, their 8-bit codes, or the low four bits of their codes;
- the two rows' fifth, or fifth and sixth, bits;
- their scales and minimums as halves or, in a K format, their byte factors.

Each four columns' codes are in the order 0, 2, 1, 3. The halves of a K format, which 256 columns
share, follow the tile's last strip.
"""

import numpy as np

from fucina.device.buffer import Array, ceil_div, round_up
from fucina.llm.formats import Format
from fucina.llm.kernels.blocks import CODINGS, Fields, split_blocks

TILE_ROWS = 16
GROUP = 32
STRIP_COLUMNS = 128

_PAIRS = TILE_ROWS // 2
_QUARTERS = STRIP_COLUMNS // GROUP


def format_type(weight_format: Format) -> str:
    """Return the C++ type that reads a slot."""
    if not weight_format.quantised:
        return f"Floating<{weight_format.name}>"
    coding = CODINGS[weight_format.name]
    two_levels = weight_format.block_size > GROUP
    arguments = coding.bits, coding.zero, coding.has_minimum, coding.group, two_levels
    return f"Quantised<{', '.join(str(int(argument)) for argument in arguments)}>"


def packed_bytes(weight_format: Format, rows: int, columns: int) -> int:
    row_bytes = weight_format.row_bytes(round_up(columns, GROUP))
    if weight_format.block_size > GROUP and CODINGS[weight_format.name].has_minimum:
        row_bytes += 4 * columns // weight_format.block_size  # Six-bit factors become bytes.
    return round_up(rows, TILE_ROWS) * row_bytes


def pack(weight_format: Format, blocks: Array) -> Array:
    group_bytes = weight_format.row_bytes(GROUP) or 1
    padding = [(0, -len(blocks) % TILE_ROWS), (0, -blocks.shape[1] % group_bytes)]
    if any(after for _, after in padding):
        blocks = np.pad(blocks, padding)
    if not weight_format.quantised:
        return _strips(_vectors(blocks.reshape(len(blocks), -1, group_bytes))).ravel()

    fields = split_blocks(weight_format, blocks)
    planes = _code_planes(fields.codes, CODINGS[weight_format.name].bits)
    halves = [part[..., None] for part in (fields.scales, fields.minimums) if part is not None]
    paired_halves = np.concatenate([_paired(part) for part in halves], axis=-1)
    if fields.group_scales is None:
        return _strips([*planes, paired_halves]).ravel()
    strips = _strips([*planes, _paired(_factors(fields))])
    shared = paired_halves.swapaxes(1, 2).reshape(len(strips), -1)
    return np.concatenate([strips, shared], axis=1).ravel()


def _code_planes(codes: Array, bits: int) -> list[Array]:
    words = codes.reshape(len(codes), -1, GROUP).view(np.uint32)  # Four columns in each.
    if bits == 8:
        return _vectors(_swap_middle_bytes(words))
    planes = _vectors(_swap_middle_bytes(_interleave(words, 4)))
    if bits > 4:
        planes.append(_paired(_swap_middle_bytes(_interleave(words >> 4, bits - 4))))
    return planes


def _swap_middle_bytes(words: Array) -> Array:
    """Put neighbouring columns 16 bits apart, where one mask turns both into halves."""
    difference = (words ^ words >> 8) & np.uint32(0xFF00)
    swapped: Array = words ^ difference * np.uint32(0x101)
    return swapped


def _interleave(words: Array, bits: int) -> Array:
    """Gather the low `bits` of each byte of neighbouring words, the first word's lowest."""
    share, mask = 8 // bits, np.uint32(0x01010101 * ((1 << bits) - 1))
    packed: Array = words[..., ::share] & mask
    for index in range(1, share):
        packed |= (words[..., index::share] & mask) << np.uint32(bits * index)
    return packed


def _factors(fields: Fields) -> Array:
    """Return two bytes for each group: the factors of scale and minimum, or of its two scales."""
    parts = [part for part in (fields.group_scales, fields.group_minimums) if part is not None]
    return np.stack(parts, axis=-1).reshape(len(fields.codes), -1, 2)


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
