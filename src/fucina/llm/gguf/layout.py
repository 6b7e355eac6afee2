"""What the reader and the writer share: GGUF's constants, and the description of a tensor."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fucina.llm.formats import Format

MAGIC = b"GGUF"
VERSION = 3
ALIGNMENT = 32
ALIGNMENT_KEY = "general.alignment"

STRING = 8
ARRAY = 9
NUMBERS: dict[int, np.dtype[Any]] = {
    0: np.dtype("<u1"),
    1: np.dtype("<i1"),
    2: np.dtype("<u2"),
    3: np.dtype("<i2"),
    4: np.dtype("<u4"),
    5: np.dtype("<i4"),
    6: np.dtype("<f4"),
    7: np.dtype("?"),
    10: np.dtype("<u8"),
    11: np.dtype("<i8"),
    12: np.dtype("<f8"),
}

Metadata = Mapping[str, Any]


@dataclass(frozen=True)
class TensorInfo:
    """A tensor in a file. `shape` is outermost first, and `offset` is from the file's start."""

    name: str
    shape: tuple[int, ...]
    format: Format
    offset: int
    nbytes: int

    @property
    def rows(self) -> int:
        """The number of rows, with all outer dimensions flattened."""
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.shape[-1])


def stored_bytes(shape: tuple[int, ...], format: Format) -> int:
    return math.prod(shape[:-1]) * format.row_bytes(shape[-1])


def aligned(offset: int, alignment: int = ALIGNMENT) -> int:
    return -(-offset // alignment) * alignment


def lay_out(tensors: Iterable[tuple[str, tuple[int, ...], Format]]) -> dict[str, TensorInfo]:
    """Place tensors one after another, for a file to come. Offsets are from the first tensor."""
    placed = {}
    offset = 0
    for name, shape, format in tensors:
        placed[name] = TensorInfo(name, shape, format, offset, stored_bytes(shape, format))
        offset = aligned(offset + placed[name].nbytes)
    return placed
