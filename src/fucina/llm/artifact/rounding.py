"""Converts rows between formats, to the same bits as llama.cpp's reference rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fucina.errors import NumericalError
from fucina.llm.families.tensors import Rows
from fucina.llm.formats import BF16, F16, F32, Q4_0, Q8_0, Format

Floats = NDArray[np.float32]

_F16_OVERFLOW = 65520.0  # The least that rounds to infinity.
_BF16_OVERFLOW = (2 - 2**-8) * 2.0**127
# Adding this and truncating rounds halves away from zero; adding 0.5 would lift 0.49999997 too.
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0)).view(np.uint32)
_SIGN = np.uint32(1 << 31)


def convert(rows: Rows, stored: Format, wanted: Format, label: str) -> Rows:
    """Return `rows` in another format. `label` names their tensor in errors."""
    values = decode(rows, stored)
    peak = finite_peak(values, label)
    if stored == wanted:
        return rows
    encode, overflow = _ENCODERS[wanted]
    _require_range(peak, overflow, wanted, label)
    return encode(values).view(np.uint8).reshape(len(rows), -1)


def searchable(rows: Rows, stored: Format, wanted: Format, label: str) -> Floats:
    """Return `rows` as float32, once it is sure that the scales of `wanted` can hold them."""
    values = decode(rows, stored)
    _require_range(finite_peak(values, label), _F16_OVERFLOW, wanted, label)
    return values


def has_reference(format: Format) -> bool:
    """Whether `convert` writes a format. The quantiser's search writes the others."""
    return format in _ENCODERS


def _require_range(peak: float, overflow: float, wanted: Format, label: str) -> None:
    if peak >= overflow:
        raise NumericalError(
            f"{label} holds {peak:.4g}, which is too large for {wanted}. "
            f"Compile to {'BF16' if peak < _BF16_OVERFLOW else 'F32'} instead."
        )


def finite_peak(values: Floats, label: str) -> float:
    """Return the greatest magnitude among `values`, all of which must be finite."""
    peak = float(max(values.max(), -values.min()))
    if not np.isfinite(peak):
        raise NumericalError(f"{label} holds NaN or infinity. The weights are damaged.")
    return peak


def decode(rows: Rows, format: Format) -> Floats:
    """Return stored rows as float32 [rows, columns]."""
    if format == F32:
        return rows.view(np.float32)
    if format == F16:
        return rows.view(np.float16).astype(np.float32)
    if format == BF16:
        return np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    from gguf import GGMLQuantizationType, dequantize

    with np.errstate(all="ignore"):  # A damaged scale gives NaN, which the caller reports.
        return np.asarray(dequantize(rows, GGMLQuantizationType(format.ggml_type)), np.float32)


def _to_bf16(values: Floats) -> NDArray[Any]:
    from ml_dtypes import bfloat16

    return values.astype(bfloat16)


def _to_q8_0(values: Floats) -> Rows:
    """A block is a scale, and 32 signed bytes of which the largest is ±127."""
    blocks = values.reshape(-1, Q8_0.block_size)
    scales = np.abs(_extremes(blocks))
    scales /= 127
    scaled = blocks * _inverses(scales)
    halves = scaled.view(np.uint32) & _SIGN
    halves |= _ALMOST_HALF
    scaled += halves.view(np.float32)
    return _pack(scales, scaled.astype(np.int8).view(np.uint8))


def _to_q4_0(values: Floats) -> Rows:
    """A block is a scale, and 32 codes from -8 to 7; byte i holds codes i and i + 16, plus 8."""
    blocks = values.reshape(-1, Q4_0.block_size)
    scales = (_extremes(blocks) + np.float32(0)) / np.float32(-8)  # The sum turns -0 into 0.
    scaled = blocks * _inverses(scales)
    scaled += np.float32(8.5)
    codes = scaled.astype(np.uint8)
    codes -= codes >> 4  # Only 16 is out of range, and it becomes 15.
    words = codes.view(np.uint64)  # [blocks, 4], eight codes to a word
    return _pack(scales, (words[:, :2] | words[:, 2:] << np.uint64(4)).view(np.uint8))


def _extremes(blocks: Floats) -> Floats:
    """Return the first value of the greatest magnitude in each block, as [blocks, 1]."""
    return np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)


def _inverses(scales: Floats) -> Floats:
    """A scale too small to invert is stored as zero anyway, so its codes may be zero too."""
    with np.errstate(divide="ignore", over="ignore"):
        inverses = np.float32(1) / scales
    inverses[np.isinf(inverses)] = 0
    return inverses


def _pack(scales: Floats, codes: Rows) -> Rows:
    return np.concatenate([scales.astype(np.float16).view(np.uint8), codes], axis=1)


# Each format's encoder, and the magnitude at which a value or its block's scale overflows.
_ENCODERS: dict[Format, tuple[Callable[[Floats], NDArray[Any]], float]] = {
    F32: (lambda values: values, np.inf),
    F16: (lambda values: values.astype(np.float16), _F16_OVERFLOW),
    BF16: (_to_bf16, _BF16_OVERFLOW),
    Q8_0: (_to_q8_0, _F16_OVERFLOW * 127),
    Q4_0: (_to_q4_0, _F16_OVERFLOW * 8),
}
