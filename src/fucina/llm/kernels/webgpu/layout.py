"""The packed layout of matrices, which `tiles.wgsl` reads.

A matrix is a sequence of tiles of 32 rows. A quad is four neighbouring rows, and a slot is a quad
at a group of 32 columns. A tile has up to three parts:

- for each group, a plane for each bit of a weight. A plane has a vector of 16 bytes for each of the
  eight quads, and the vector a word for each row, so eight threads read 128 bytes in one piece;
- for each slot, its factors: words with a byte for each row;
- for each block of columns and each quad, the four rows' scales, and then their minimums.

Byte k of a word of codes belongs to column k of several quartets of columns, the first lowest. The
low eight, four or two bits of the codes come first, and their other bits have the last planes.
"""

import numpy as np

from fucina.device.buffer import Array, ceil_div
from fucina.llm.formats import BF16, FORMATS, IQ2_XXS, Format
from fucina.llm.kernels.blocks import (
    CODINGS,
    Coding,
    factors_by_run,
    gather_bits,
    split_blocks,
)

TILE_ROWS = 32
GROUP = 32
PACKED_FORMATS = tuple(each for each in FORMATS.values() if each != IQ2_XXS)

_QUADS = TILE_ROWS // 4


def describe(weight_format: Format) -> str:
    """Return the WGSL value, a `Format`, by which a kernel reads a matrix."""
    if not weight_format.quantised:
        return f"floating({_bits(weight_format)}, {str(weight_format == BF16).lower()})"
    coding = CODINGS[weight_format.name]
    levels = bytes(level + 128 for level in coding.levels).ljust(16, b"\0")
    words = ", ".join(f"{word:#x}" for word in np.frombuffer(levels, np.uint32))
    fields = (
        coding.bits,
        False,
        coding.zero,
        coding.has_minimum,
        coding.group < GROUP,
        weight_format.block_size // GROUP,
        _factor_words(weight_format),
        _scale_words(weight_format),
    )
    return f"Format({', '.join(str(field).lower() for field in fields)}, vec4u({words}))"


def tile_bytes(weight_format: Format, columns: int) -> int:
    slot_words = 4 * _bits(weight_format) + _factor_words(weight_format)
    scale_words = columns // weight_format.block_size * _scale_words(weight_format)
    return 4 * _QUADS * (ceil_div(columns, GROUP) * slot_words + scale_words)


def packed_bytes(weight_format: Format, rows: int, columns: int) -> int:
    return ceil_div(rows, TILE_ROWS) * tile_bytes(weight_format, columns)


def pack(weight_format: Format, blocks: Array) -> Array:
    group_bytes = 1 if weight_format.quantised else weight_format.row_bytes(GROUP)
    padding = [(0, -len(blocks) % TILE_ROWS), (0, -blocks.shape[1] % group_bytes)]
    if any(after for _, after in padding):
        blocks = np.pad(blocks, padding)
    if not weight_format.quantised:
        return _planes(np.ascontiguousarray(blocks).view(np.uint32)).ravel()

    fields, coding = split_blocks(weight_format, blocks), CODINGS[weight_format.name]
    parts = [_planes(_code_words(fields.codes, coding))]
    if fields.group_scales is not None:
        parts.append(_by_quad(factors_by_run(fields, coding, GROUP)))
    scales = [part for part in (fields.scales, fields.minimums) if part is not None]
    return np.concatenate([*parts, _by_quad(np.stack(scales, axis=-1))], axis=1).ravel()


def _bits(weight_format: Format) -> int:
    coding = CODINGS.get(weight_format.name)
    return coding.bits if coding else 8 * weight_format.block_bytes


def _factor_words(weight_format: Format) -> int:
    if weight_format.block_size <= GROUP:
        return 0
    coding = CODINGS[weight_format.name]
    return 2 if coding.has_minimum or coding.group < GROUP else 1


def _scale_words(weight_format: Format) -> int:
    if not weight_format.quantised:
        return 0
    coding = CODINGS[weight_format.name]
    return 1 if coding.power_of_two else 4 if coding.has_minimum else 2


def _code_words(codes: Array, coding: Coding) -> Array:
    """Return `[rows, groups * bits]`."""
    quartets = codes.reshape(len(codes), -1, GROUP).view(np.uint32)
    low_bits = 1 << coding.bits.bit_length() - 1
    parts = [gather_bits(quartets, low_bits)]
    if high_bits := coding.bits - low_bits:
        parts.append(gather_bits(quartets >> low_bits, high_bits))
    return np.concatenate(parts, axis=-1).reshape(len(codes), -1)


def _planes(words: Array) -> Array:
    """Turn `[rows, words]` into the bytes of `[tiles, words, rows of a tile]`."""
    by_tile = words.reshape(-1, TILE_ROWS, words.shape[1]).swapaxes(1, 2)
    return np.ascontiguousarray(by_tile).reshape(len(by_tile), -1).view(np.uint8)


def _by_quad(field: Array) -> Array:
    """Turn `[rows, runs, n]` into the bytes of `[tiles, runs, quads, n, rows of a quad]`."""
    by_tile = field.reshape(-1, _QUADS, 4, *field.shape[1:]).transpose(0, 3, 1, 4, 2)
    return np.ascontiguousarray(by_tile).reshape(len(by_tile), -1).view(np.uint8)
