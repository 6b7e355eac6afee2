"""Takes GGUF's quantised blocks apart into the fields that every backend's layouts are made of."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from fucina.device.buffer import Array
from fucina.llm.formats import Format


@dataclass(frozen=True)
class Coding:
    """How a format's fields give a weight:

    `scale * group_scale * (code - zero) + minimum * group_minimum`

    A block has one scale, and one minimum if `has_minimum`. Where it has several groups of `group`
    weights, each has an integer factor for both; otherwise those factors are 1.

    With `levels`, a code stands for `levels[code]`. With `power_of_two`, a scale is a byte `e` that
    stands for `2 ** (e - 128)`. With `on_grid`, eight weights share one code: they are
    `grid()[code] / 8`, each with a sign of its own.
    """

    bits: int
    zero: int
    has_minimum: bool
    group: int = 32
    levels: tuple[int, ...] = ()
    power_of_two: bool = False
    on_grid: bool = False


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # Twice E2M1's values.

CODINGS = {
    "Q4_0": Coding(4, 8, False),
    "Q4_1": Coding(4, 0, True),
    "Q5_0": Coding(5, 16, False),
    "Q5_1": Coding(5, 0, True),
    "Q8_0": Coding(8, 128, False),
    "Q2_K": Coding(2, 0, True, group=16),
    "Q3_K": Coding(3, 4, False, group=16),
    "Q4_K": Coding(4, 0, True),
    "Q5_K": Coding(5, 0, True),
    "Q6_K": Coding(6, 32, False, group=16),
    "IQ2_XXS": Coding(2, 0, False, on_grid=True),
    "IQ4_NL": Coding(4, 0, False, levels=_IQ4_LEVELS),
    "IQ4_XS": Coding(4, 0, False, levels=_IQ4_LEVELS),
    "MXFP4": Coding(4, 0, False, levels=_FP4_LEVELS, power_of_two=True),
}


@dataclass(frozen=True)
class Fields:
    codes: Array  # uint8 [rows, blocks, block size], in the order of the columns; on a grid, / 8
    scales: Array  # float16 [rows, blocks], or uint8 for powers of two
    minimums: Array | None = None  # float16 [rows, blocks]
    group_scales: Array | None = None  # int8 [rows, blocks, groups]
    group_minimums: Array | None = None  # int8 [rows, blocks, groups]
    signs: Array | None = None  # uint8, like a grid's codes: bit i negates weight i; even parity


def gather_bits(words: Array, bits: int) -> Array:
    """Fill each byte with the low `bits` of that byte of neighbouring words, the first lowest."""
    share, mask = 8 // bits, np.uint32(0x01010101 * ((1 << bits) - 1))
    packed: Array = words[..., ::share] & mask
    for index in range(1, share):
        packed |= (words[..., index::share] & mask) << np.uint32(bits * index)
    return packed


def factors_by_run(fields: Fields, coding: Coding, columns: int) -> Array:
    """Return `[rows, runs of so many columns, bytes]`. Four factors share two bytes, as nibbles."""
    parts = [part for part in (fields.group_scales, fields.group_minimums) if part is not None]
    spans = columns // coding.group
    if spans == len(parts) == 2:
        parts = [parts[0] | parts[1] << 4]
    return np.stack(parts, axis=-1).reshape(len(fields.codes), -1, spans * len(parts))


@cache
def grid() -> Array:
    """Return IQ2_XXS's 256 sets of eight magnitudes, int8 `[256, 8]`."""
    from gguf.quants import IQ2_XXS

    IQ2_XXS.init_grid()  # type: ignore[no-untyped-call]
    return np.asarray(IQ2_XXS.grid).reshape(256, 8).astype(np.int8)


def split_blocks(weight_format: Format, rows: Array) -> Fields:
    """Return the fields of quantised rows, uint8 `[rows, row bytes]`."""
    blocks = rows.reshape(len(rows), -1, weight_format.block_bytes)
    match weight_format.name:
        case "Q8_0":
            return Fields(blocks[..., 2:] ^ 0x80, _half(blocks, 0))
        case "Q4_0" | "IQ4_NL":
            return Fields(_planes(blocks[..., 2:], 4, run=16), _half(blocks, 0))
        case "Q4_1":
            return Fields(_planes(blocks[..., 4:], 4, run=16), _half(blocks, 0), _half(blocks, 2))
        case "Q5_0":
            return Fields(_five_bit_codes(blocks[..., 2:]), _half(blocks, 0))
        case "Q5_1":
            return Fields(_five_bit_codes(blocks[..., 4:]), _half(blocks, 0), _half(blocks, 2))
        case "Q2_K":
            factors = blocks[..., :16]
            groups = (factors & 15).view(np.int8), (factors >> 4).view(np.int8)
            codes = _planes(blocks[..., 16:80], 2, run=32)
            return Fields(codes, _half(blocks, 80), -_half(blocks, 82), *groups)
        case "Q3_K":
            high = _planes(blocks[..., :32], 1, run=32)
            codes = _planes(blocks[..., 32:96], 2, run=32) | high << 2
            low_factors = _planes(blocks[..., 96:104], 4, run=8)
            high_factors = _bit_fields(blocks[..., None, 104:108], 2, axis=-2)
            return Fields(codes, _half(blocks, 108), None, _centred(low_factors, high_factors))
        case "Q4_K":
            return _k_fields(blocks, _planes(blocks[..., 16:], 4, run=32))
        case "Q5_K":
            high = _planes(blocks[..., 16:48], 1, run=32)
            return _k_fields(blocks, _planes(blocks[..., 48:], 4, run=32) | high << 4)
        case "Q6_K":
            high = _planes(blocks[..., 128:192], 2, run=32)
            codes = _planes(blocks[..., :128], 4, run=64) | high << 4
            return Fields(codes, _half(blocks, 208), None, blocks[..., 192:208].view(np.int8))
        case "IQ2_XXS":
            return _grid_fields(blocks)
        case "IQ4_XS":
            low_factors = _bit_fields(blocks[..., 4:8, None], 4, axis=-1)
            factors = _centred(low_factors, _bit_fields(blocks[..., 2:4, None], 2, axis=-1))
            return Fields(_planes(blocks[..., 8:], 4, run=16), _half(blocks, 0), None, factors)
        case "MXFP4":
            return Fields(_planes(blocks[..., 1:], 4, run=16), blocks[..., 0].copy())
    raise ValueError(f"{weight_format} has no blocks")


def _half(blocks: Array, offset: int) -> Array:
    return np.ascontiguousarray(blocks[..., offset : offset + 2]).view(np.float16)[..., 0]


def _planes(packed: Array, bits: int, run: int) -> Array:
    """Unpack runs of `run` bytes, whose lowest `bits` come first, then the next, and so on."""
    outer = packed.shape[:-1]
    words = np.ascontiguousarray(packed).view(np.uint64)  # Eight bytes at a time.
    mask = np.uint64(0x0101010101010101 * ((1 << bits) - 1))
    planes = [(words >> np.uint64(shift) & mask) for shift in range(0, 8, bits)]
    runs = [plane.view(f"V{run}") for plane in planes]
    return np.stack(runs, axis=-1).view(np.uint8).reshape(*outer, -1)


def _bit_fields(packed: Array, bits: int, axis: int) -> Array:
    """Spread each byte's fields, lowest first, along `axis`, and join the last two dimensions."""
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.concatenate(parts, axis=axis).reshape(*packed.shape[:-2], -1)


def _centred(low: Array, high: Array) -> Array:
    """Join four and two bits into a factor within [-32, 31]."""
    factors: Array = (low | high << 4).view(np.int8) - np.int8(32)
    return factors


def _five_bit_codes(packed: Array) -> Array:
    high = np.unpackbits(np.ascontiguousarray(packed[..., :4]).ravel(), bitorder="little")
    low = _planes(packed[..., 4:], 4, run=16)
    codes: Array = low | high.reshape(low.shape) * np.uint8(16)
    return codes


def _k_fields(blocks: Array, codes: Array) -> Fields:
    """Twelve bytes hold eight six-bit scales and minimums; the last four of each are split."""
    scales, minimums, rest = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    group_scales = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=-1)
    group_minimums = np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=-1)
    return Fields(
        codes,
        _half(blocks, 0),
        -_half(blocks, 2),
        group_scales.view(np.int8),
        group_minimums.view(np.int8),
    )


def _grid_fields(blocks: Array) -> Fields:
    """A group is four codes, then a word of seven signs for each, and four bits of its factor."""
    words = np.ascontiguousarray(blocks[..., 2:]).view(np.uint32)
    codes, rest = np.ascontiguousarray(words[..., 0::2]).view(np.uint8), words[..., 1::2]
    sevens = np.stack([(rest >> shift & 127).astype(np.uint8) for shift in (0, 7, 14, 21)], axis=-1)
    signs = sevens | np.bitwise_count(sevens) << 7
    factors = (2 * (rest >> 28) + 1).astype(np.int8)
    return Fields(codes, _half(blocks, 0), None, factors, signs=signs.reshape(codes.shape))
