"""Typed views of device memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

ALIGNMENT = 256
"""Every allocation starts on a multiple of this many bytes."""


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Memory(Protocol):
    """One allocation of a backend. It is freed when its last view goes."""

    address: int
    nbytes: int


@dataclass(frozen=True)
class Buffer:
    """A dense, row-major array that starts `offset` bytes into an allocation."""

    memory: Memory
    offset: int
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def address(self) -> int:
        return self.memory.address + self.offset

    def view(self, shape: Shape, dtype: DTypeLike | None = None, offset: int = 0) -> "Buffer":
        """Return another array over these bytes, from byte `offset` on."""
        element = self.dtype if dtype is None else np.dtype(dtype)
        part = Buffer(self.memory, self.offset + offset, shape, element)
        if offset < 0 or offset + part.nbytes > self.nbytes:
            raise ValueError(f"{part.nbytes} bytes at {offset} pass a buffer of {self.nbytes}")
        return part

    def __getitem__(self, rows: slice) -> "Buffer":
        """Return a range of the outermost dimension."""
        first, end, step = rows.indices(self.shape[0])
        if step != 1:
            raise ValueError("a buffer is dense, so a slice of it has no step")
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        shape = (max(end - first, 0), *self.shape[1:])
        return replace(self, offset=self.offset + first * row_bytes, shape=shape)

    def overlaps(self, other: "Buffer") -> bool:
        start = max(self.offset, other.offset)
        end = min(self.offset + self.nbytes, other.offset + other.nbytes)
        return self.memory is other.memory and start < end


Allocate = Callable[[Shape, DTypeLike], Buffer]


class _NoMemory:
    address = nbytes = 0


def unbacked(shape: Shape, dtype: DTypeLike) -> Buffer:
    """Return a buffer without memory. It can be cut up and bound, to plan or describe a launch."""
    return Buffer(_NoMemory(), 0, shape, np.dtype(dtype))
