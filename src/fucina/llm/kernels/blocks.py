"""Takes GGUF's quantised blocks apart into the fields that every backend's layouts are made of."""

from dataclasses import dataclass

import numpy as np

from fucina.device.buffer import Array
from fucina.llm.formats import Format


@dataclass(frozen=True)
class Coding:
    """How a format's fields give a weight:

    `scale * group_scale * (code - zero) + minimum * group_minimum`

    A block has one scale, and one minimum if `has_minimum`. Where it has several groups of `group`
    weights, each has an integer factor for both; otherwise those factors are 1.
    """

    bits: int
    zero: int
    has_minimum: bool
    group: int = 32


CODINGS = {
    "Q4_0": Coding(4, 8, False),
    "Q4_1": Coding(4, 0, True),
    "Q5_0": Coding(5, 16, False),
    "Q5_1": Coding(5, 0, True),
    "Q8_0": Coding(8, 128, False),
    "Q4_K": Coding(4, 0, True),
    "Q5_K": Coding(5, 0, True),
    "Q6_K": Coding(6, 32, False, group=16),
}


@dataclass(frozen=True)
class Fields:
    codes: Array  # uint8 [rows, blocks, block size], in the order of the columns
    scales: Array  # float16 [rows, blocks]
    minimums: Array | None = None  # float16 [rows, blocks]
    group_scales: Array | None = None  # int8 [rows, blocks, groups]
    group_minimums: Array | None = None  # int8 [rows, blocks, groups]


def split_blocks(weight_format: Format, rows: Array) -> Fields:
    """Return the fields of quantised rows, uint8 `[rows, row bytes]`."""
    blocks = rows.reshape(len(rows), -1, weight_format.block_bytes)
    match weight_format.name:
        case "Q8_0":
            return Fields(blocks[..., 2:] ^ 0x80, _half(blocks, 0))
        case "Q4_0":
            return Fields(_planes(blocks[..., 2:], 4, run=16), _half(blocks, 0))
        case "Q4_1":
            return Fields(_planes(blocks[..., 4:], 4, run=16), _half(blocks, 0), _half(blocks, 2))
        case "Q5_0":
            return Fields(_five_bit_codes(blocks[..., 2:]), _half(blocks, 0))
        case "Q5_1":
            return Fields(_five_bit_codes(blocks[..., 4:]), _half(blocks, 0), _half(blocks, 2))
        case "Q4_K":
            return _k_fields(blocks, _planes(blocks[..., 16:], 4, run=32))
        case "Q5_K":
            high = _planes(blocks[..., 16:48], 1, run=32)
            return _k_fields(blocks, _planes(blocks[..., 48:], 4, run=32) | high << 4)
        case "Q6_K":
            high = _planes(blocks[..., 128:192], 2, run=32)
            codes = _planes(blocks[..., :128], 4, run=64) | high << 4
            return Fields(codes, _half(blocks, 208), None, blocks[..., 192:208].view(np.int8))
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
