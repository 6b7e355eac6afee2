"""Buffers in the host's own memory."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from fucina.device import host
from fucina.device.base import Device
from fucina.device.buffer import Array, Buffer, Memory
from fucina.errors import CapacityError, StorageError
from fucina.sizes import format_bytes

# A forked child must get copies of the pages. Windows has no fork, and would count them twice.
_OWN_PAGES = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY


class HostMemory:
    """Mapped pages. Anonymous ones read as zero, and take memory only once they are written."""

    def __init__(self, pages: mmap.mmap) -> None:
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # A hint, which a kernel built without huge pages refuses.
                pages.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = np.frombuffer(pages, np.uint8)
        self.address: int = self._bytes.ctypes.data
        self.nbytes = len(pages)


class _Lent:
    """An array's memory, which stays alive with the buffers that view it."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.address: int = array.ctypes.data
        self.nbytes = array.nbytes


def lend(array: Array) -> Buffer:
    """Return a CPU buffer over a dense array's own memory."""
    if not array.flags.c_contiguous:
        raise ValueError("only a dense array can be lent")
    return Buffer(_Lent(array), 0, array.shape, array.dtype)


class HostDevice(Device):
    """Its buffers are in the host's memory. So are those of a device that stands in for a GPU."""

    def map_file(self, path: Path) -> Buffer:
        try:
            with path.open("rb") as file:
                memory = HostMemory(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise StorageError(f"Could not map {path}: {error.strerror}.") from error
        return Buffer(memory, 0, (memory.nbytes,), np.dtype(np.uint8))

    def free_bytes(self) -> int:
        return host.available_memory()

    def synchronize(self) -> None:
        pass  # A replay returns when it has finished.

    def _allocate(self, nbytes: int) -> Memory:
        try:
            return HostMemory(mmap.mmap(-1, max(nbytes, 1), access=_OWN_PAGES))
        except (OSError, OverflowError) as error:
            raise CapacityError(
                f"Could not allocate {format_bytes(nbytes)} of memory; "
                f"{format_bytes(self.free_bytes())} are free."
            ) from error

    def _write(self, buffer: Buffer, array: Array) -> None:
        ctypes.memmove(buffer.address, array.ctypes.data, array.nbytes)

    def _read(self, array: Array, buffer: Buffer) -> None:
        ctypes.memmove(array.ctypes.data, buffer.address, array.nbytes)

    def _copy(self, target: Buffer, source: Buffer) -> None:
        ctypes.memmove(target.address, source.address, source.nbytes)
