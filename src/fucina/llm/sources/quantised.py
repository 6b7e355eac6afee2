"""Checkpoints that are stored in FP8 or MXFP4, where a weight comes with a tensor of scales."""

import math
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fucina.device.buffer import ceil_div
from fucina.errors import FormatError, UnsupportedError
from fucina.llm.families.tensors import Rows, Tensor
from fucina.llm.formats import F32, MXFP4

_KEY = "quantization_config"
_TYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "float8_e8m0fnu",  # Scales, from before safetensors had the type.
}
_FP8 = ("F8_E4M3", "F8_E5M2")
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Despite the name, weights are multiplied by both.
# These round activations, keys and values to FP8, which fucina does not do.
_UNUSED = (".input_scale", ".input_scale_ub", "activation_scale", ".output_scale")
_UNUSED_IN_ATTENTION = (".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale")

Settings = Mapping[str, Any]


def take_settings(config: Settings, origin: str) -> tuple[dict[str, Any], Settings]:
    """Return a config.json without its quantisation, and that. Unknown methods are refused."""
    plain = {key: value for key, value in config.items() if key != _KEY}
    settings = config.get(_KEY)
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = {key: value for key, value in text.items() if key != _KEY}
        settings = settings or text.get(_KEY)
    if not settings and config.get("quantization"):
        raise UnsupportedError(
            f"{origin} has a 'quantization': its weights are already quantised, as by MLX. Use the "
            "model's original checkpoint, or a GGUF file."
        )
    if not settings:
        return plain, {}
    if not isinstance(settings, dict) or not _is_known(settings):
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
        raise UnsupportedError(
            f"{origin} has a {_KEY!r}: its weights are already quantised, by the method "
            f"{reprlib.repr(method)}. Of such checkpoints fucina reads plain FP8 and MXFP4. Use "
            "the model's original checkpoint, or a GGUF file."
        )
    return plain, settings


def _is_known(settings: Settings) -> bool:
    match settings.get("quant_method"):
        case "fp8" | "fbgemm_fp8" | "mxfp4":
            return True
        case "modelopt":
            return str(settings.get("quant_algo")).startswith("FP8")
        case "compressed-tensors":  # A transform would rotate the inputs of the weights.
            floats = settings.get("format") in ("float-quantized", "naive-quantized")
            return floats and not settings.get("transform_config")
    return False


def join_scales(
    tensors: Mapping[str, Tensor], settings: Settings, origin: str
) -> dict[str, Tensor]:
    """Make one tensor of each weight and its scales: float32 of FP8, and GGUF's blocks of MXFP4."""
    joined = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.format.name in _FP8 and not name.endswith(_SCALE_SUFFIXES):
            names = [name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in tensors]
            if not names:
                raise FormatError(f"{origin} has the FP8 tensor {name!r}, but not its scales.")
            joined[name] = _scaled(tensor, joined.pop(names[0]), _block(settings), origin)
        elif name.endswith("_blocks") and settings.get("quant_method") == "mxfp4":
            stem = name.removesuffix("_blocks")
            if f"{stem}_scales" not in tensors or stem in tensors:
                raise FormatError(f"{origin} must have {name!r} with its scales, or else {stem!r}.")
            joined[stem] = _mxfp4(joined.pop(name), joined.pop(f"{stem}_scales"), origin)
    if any(tensor.format.name in _FP8 for tensor in tensors.values()):
        unused = _UNUSED + _UNUSED_IN_ATTENTION
        return {name: tensor for name, tensor in joined.items() if not name.endswith(unused)}
    return joined


def _block(settings: Settings) -> tuple[int, int] | None:
    """Return the rows and columns that share a scale, if the settings state them."""
    match settings:
        case {"weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
        case {"config_groups": {**groups}}:
            for group in groups.values():
                match group:
                    case {"weights": {"block_structure": [_, _] as sides}}:
                        return _block({"weight_block_size": sides})
    return None


def _scaled(weight: Tensor, scales: Tensor, block: tuple[int, int] | None, origin: str) -> Tensor:
    """A matrix, or each of a stack, has one scale, one for each row, or one for each block."""
    *outer, rows, columns = (1, *weight.shape)
    matrices, scale_count = math.prod(outer), math.prod(scales.shape)
    misfit = FormatError(
        f"{origin}: the scales {scales.origin!r}, {scales.format} {list(scales.shape)}, do not fit "
        f"their weights, {list(weight.shape)}, in blocks of {list(block or (1, columns))}."
    )
    if scales.format.name not in _TYPES or not scale_count or 0 in weight.shape:
        raise misfit
    # The scales form a `grid` of matrices, rows and columns, and each covers a box of `sides`.
    if scale_count == 1:
        grid, sides = (1, 1, 1), (matrices, rows, columns)
    elif scale_count == matrices:
        grid, sides = (matrices, 1, 1), (1, rows, columns)
    else:
        by_row = (*weight.shape[:-1], 1), weight.shape[:-1]
        height, width = (1, columns) if block is None or scales.shape in by_row else block
        grid = (matrices, ceil_div(rows, height), ceil_div(columns, width))
        sides = (1, height, min(width, columns))
        if scales.shape not in (*by_row, (*weight.shape[:-2], *grid[1:])):
            raise misfit

    def read(first: int, count: int) -> Rows:
        matrix, row = np.divmod(np.arange(first, first + count), rows)
        every = _floats(scales, 0, scales.rows).reshape(grid)
        factors = every[matrix // sides[0], row // sides[1]].repeat(sides[2], axis=1)
        with np.errstate(all="ignore"):  # Damage gives NaN, which the compiler reports.
            values: NDArray[np.float32] = _floats(weight, first, count) * factors[:, :columns]
        return values.view(np.uint8)

    return Tensor(weight.origin, weight.shape, F32, read)


def _floats(tensor: Tensor, first: int, count: int) -> NDArray[np.float32]:
    rows = tensor.read(first, count)
    if tensor.format.block_bytes == 1:
        return _byte_values(tensor.format.name)[rows]
    return rows.view(_element(tensor.format.name)).astype(np.float32)


@cache
def _byte_values(name: str) -> NDArray[np.float32]:
    return np.arange(256, dtype=np.uint8).view(_element(name)).astype(np.float32)


def _element(name: str) -> np.dtype[Any]:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, _TYPES[name], _TYPES[name]))


def _mxfp4(codes: Tensor, scales: Tensor, origin: str) -> Tensor:
    """Here a byte holds two neighbours; in GGUF it holds weights i and i + 16 of its block."""
    fits = codes.shape == (*scales.shape, MXFP4.block_size // 2) and 0 not in codes.shape
    if not fits or codes.format.name != "U8" or scales.format.name not in ("U8", "F8_E8M0"):
        raise FormatError(
            f"{origin}: {codes.origin!r} and {scales.origin!r} are not MXFP4, which has 16 bytes "
            "of codes for each byte of scale."
        )
    *outer, blocks = scales.shape

    def read(first: int, count: int) -> Rows:
        pairs = codes.read(first * blocks, count * blocks)
        low, high = pairs[:, :8], pairs[:, 8:]
        stored = np.empty((count * blocks, MXFP4.block_bytes), np.uint8)
        stored[:, 0] = scales.read(first, count).ravel()
        stored[:, 1::2] = low & 15 | high << 4
        stored[:, 2::2] = low >> 4 | high & 0xF0
        return stored.reshape(count, -1)

    return Tensor(codes.origin, (*outer, blocks * MXFP4.block_size), MXFP4, read)
