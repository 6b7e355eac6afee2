"""The weight formats of GGUF that fucina runs."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Format:
    """A row is stored as blocks: `block_bytes` bytes for each `block_size` weights."""

    name: str
    ggml_type: int
    block_size: int
    block_bytes: int

    @property
    def quantised(self) -> bool:
        return self.block_size > 1

    @property
    def bits(self) -> float:
        """For each weight, with its share of the scales."""
        return 8 * self.block_bytes / self.block_size

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes

    def __str__(self) -> str:
        return self.name


F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
BF16 = Format("BF16", 30, 1, 2)
Q4_0 = Format("Q4_0", 2, 32, 18)
Q4_1 = Format("Q4_1", 3, 32, 20)
Q5_0 = Format("Q5_0", 6, 32, 22)
Q5_1 = Format("Q5_1", 7, 32, 24)
Q8_0 = Format("Q8_0", 8, 32, 34)
Q2_K = Format("Q2_K", 10, 256, 84)
Q3_K = Format("Q3_K", 11, 256, 110)
Q4_K = Format("Q4_K", 12, 256, 144)
Q5_K = Format("Q5_K", 13, 256, 176)
Q6_K = Format("Q6_K", 14, 256, 210)
IQ2_XXS = Format("IQ2_XXS", 16, 256, 66)
IQ4_NL = Format("IQ4_NL", 20, 32, 18)
IQ4_XS = Format("IQ4_XS", 23, 256, 136)
MXFP4 = Format("MXFP4", 39, 32, 17)

_FLOATS = (F32, F16, BF16)
_LINEAR = (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, Q2_K, Q3_K)
_TABLED = (IQ4_NL, IQ4_XS, IQ2_XXS, MXFP4)
FORMATS = {each.name: each for each in (*_FLOATS, *_LINEAR, *_TABLED)}
"""Some backend has kernels for these."""


@cache
def can_unpack(weight_format: Format) -> bool:
    """Whether a format's values can be read, and so be widened where no kernel takes it."""
    if weight_format in FORMATS.values():
        return True
    import numpy as np
    from gguf import GGMLQuantizationType, dequantize

    try:
        kind = GGMLQuantizationType(weight_format.ggml_type)
        dequantize(np.zeros((1, weight_format.block_bytes), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return False
    return True
