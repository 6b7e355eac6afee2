"""llama.cpp's names for the ways to quantise a whole model."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral

from fucina.errors import InputError, UnsupportedError
from fucina.llm.artifact.mixes import MIXES
from fucina.llm.families import Tensor
from fucina.llm.formats import Format
from fucina.llm.gguf import Metadata, TensorInfo
from fucina.progress import log

DEFAULT = "Q8_0"
WRITABLE = tuple(MIXES)

FILE_TYPE_KEY = "general.file_type"
FILE_TYPES = {
    "F32": 0,
    "F16": 1,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q8_0": 7,
    "Q5_0": 8,
    "Q5_1": 9,
    "Q2_K": 10,
    "Q3_K_S": 11,
    "Q3_K_M": 12,
    "Q3_K_L": 13,
    "Q4_K_S": 14,
    "Q4_K_M": 15,
    "Q5_K_S": 16,
    "Q5_K_M": 17,
    "Q6_K": 18,
    "IQ2_XXS": 19,
    "IQ2_XS": 20,
    "Q2_K_S": 21,
    "IQ3_XS": 22,
    "IQ3_XXS": 23,
    "IQ1_S": 24,
    "IQ4_NL": 25,
    "IQ3_S": 26,
    "IQ3_M": 27,
    "IQ2_S": 28,
    "IQ2_M": 29,
    "IQ4_XS": 30,
    "IQ1_M": 31,
    "BF16": 32,
    "TQ1_0": 36,
    "TQ2_0": 37,
    "MXFP4_MOE": 38,
}
_SHORT_NAMES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def preset_name(quant: str) -> str:
    """Return the proper spelling of one of llama.cpp's names."""
    name = str(quant).strip().upper()
    name = _SHORT_NAMES.get(name, name)
    if name not in FILE_TYPES:
        raise InputError(f"{quant!r} is not a quantisation. Choose from {', '.join(WRITABLE)}.")
    return name


def announce_default(quant: str | None) -> None:
    if quant is None:
        log.info("Weights are %s by default; --quant chooses another format.", DEFAULT)


def writable_preset(quant: str | None) -> str:
    name = DEFAULT if quant is None else preset_name(quant)
    if name not in WRITABLE:
        raise UnsupportedError(
            f"fucina does not write {name}; it writes {', '.join(WRITABLE)}. "
            "For others, compile to F16 and give that file to llama.cpp's llama-quantize."
        )
    return name


def names_a_size(preset: str) -> bool:
    """Whether a preset is a small, medium or large mix, and not the name of one format."""
    return preset.endswith(("_S", "_M", "_L"))


def quant_of(metadata: Metadata, tensors: Mapping[str, TensorInfo | Tensor]) -> str:
    """Return the preset that a model declares, or else the format of most of its rows."""
    declared = metadata.get(FILE_TYPE_KEY)
    for name, file_type in FILE_TYPES.items():
        if isinstance(declared, Integral) and declared == file_type:
            return name
    rows: Counter[str] = Counter()
    for tensor in tensors.values():
        rows[tensor.format.name] += tensor.rows
    return _preset_of_format(max(rows, key=rows.__getitem__, default="none"))


def nearest_preset(tensors: Iterable[TensorInfo]) -> str:
    """Name a mix that follows no preset, by the format in use that is nearest its mean bits."""
    counts: Counter[Format] = Counter()
    for tensor in tensors:
        counts[tensor.format] += math.prod(tensor.shape)
    mean = sum(format.bits * count for format, count in counts.items()) / counts.total()
    nearest = min(counts, key=lambda format: (abs(format.bits - mean), -counts[format]))
    return _preset_of_format(nearest.name)


def _preset_of_format(name: str) -> str:
    return _SHORT_NAMES.get(name, name)
