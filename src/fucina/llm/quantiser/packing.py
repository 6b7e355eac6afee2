"""Puts fields together into GGUF's blocks: the inverse of `kernels.blocks.split_blocks`."""

import numpy as np

from fucina.device.buffer import Array
from fucina.llm.formats import Format
from fucina.llm.kernels.blocks import Fields


def join_blocks(format: Format, fields: Fields) -> Array:
    """Return quantised rows, uint8 `[rows, row bytes]`."""
    return np.concatenate(_parts(format, fields), axis=-1).reshape(len(fields.codes), -1)


def _parts(format: Format, fields: Fields) -> list[Array]:
    codes, scale = fields.codes, _bytes(fields.scales)
    match format.name, fields.minimums, fields.group_scales, fields.group_minimums:
        case "Q8_0", *_:
            return [scale, codes ^ 0x80]
        case "Q4_0" | "IQ4_NL", *_:
            return [scale, _planes(codes, 4, run=16)]
        case "Q4_1", np.ndarray() as minimums, *_:
            return [scale, _bytes(minimums), _planes(codes, 4, run=16)]
        case "Q5_0", *_:
            return [scale, *_five_bit_codes(codes)]
        case "Q5_1", np.ndarray() as minimums, *_:
            return [scale, _bytes(minimums), *_five_bit_codes(codes)]
        case "Q2_K", np.ndarray() as minimums, np.ndarray() as scales, np.ndarray() as factors:
            both = (scales | factors << 4).view(np.uint8)
            return [both, _planes(codes, 2, run=32), scale, _bytes(-minimums)]
        case "Q3_K", _, np.ndarray() as scales, _:
            factors = (scales + 32).view(np.uint8)
            high, low = _planes(codes, 1, run=32, first=2), _planes(codes, 2, run=32)
            return [high, low, _planes(factors, 4, run=8), _planes(factors, 2, 4, first=4), scale]
        case "Q4_K" | "Q5_K", np.ndarray() as minimums, np.ndarray() as a, np.ndarray() as b:
            header = [scale, _bytes(-minimums), *_six_bit_factors(a, b)]
            fifth = [_planes(codes, 1, run=32, first=4)] if format.name == "Q5_K" else []
            return [*header, *fifth, _planes(codes, 4, run=32)]
        case "Q6_K", _, np.ndarray() as scales, _:
            low, high = _planes(codes, 4, run=64), _planes(codes, 2, run=32, first=4)
            return [low, high, scales.view(np.uint8), scale]
        case "IQ4_XS", _, np.ndarray() as scales, _:
            factors = (scales + 32).view(np.uint8)
            high, low = _planes(factors, 2, run=1, first=4), _planes(factors, 4, run=1)
            return [scale, high, low, _planes(codes, 4, run=16)]
    raise ValueError(f"{format} is not written from fields")


def _bytes(halves: Array) -> Array:
    return halves[..., None].view(np.uint8)


def _planes(values: Array, bits: int, run: int, first: int = 0) -> Array:
    """Pack `bits` of each value, from bit `first` on.

    A run of `run` values takes the lowest bits of as many bytes, the next run the next, and so on.
    """
    word = np.dtype(f"u{min(run, 8)}")  # Up to eight values at a time.
    mask = word.type(int.from_bytes(bytes([(1 << bits) - 1]) * word.itemsize))
    runs = values.view(f"V{run}").reshape(-1, 8 // bits)
    packed = np.zeros(values.size * bits // 8 // word.itemsize, word)
    for plane in range(8 // bits):
        words = runs[:, plane].copy().view(word)
        words >>= word.type(first)
        words &= mask
        words <<= word.type(plane * bits)
        packed |= words
    return packed.view(np.uint8).reshape(*values.shape[:-1], -1)


def _five_bit_codes(codes: Array) -> list[Array]:
    high = np.packbits((codes & 16).ravel(), bitorder="little")
    return [high.reshape(*codes.shape[:-1], -1), _planes(codes, 4, run=16)]


def _six_bit_factors(scales: Array, minimums: Array) -> list[Array]:
    """Twelve bytes hold eight scales and eight minimums; the last four of each are split."""
    a, b = scales.view(np.uint32), minimums.view(np.uint32)  # [..., 2], four factors to a word
    low, top = np.uint32(0x0F0F0F0F), np.uint32(0x30303030)
    words = (
        a[..., 0] | (a[..., 1] & top) << 2,
        b[..., 0] | (b[..., 1] & top) << 2,
        a[..., 1] & low | (b[..., 1] & low) << 4,
    )
    return [np.stack(words, axis=-1).view(np.uint8)]
