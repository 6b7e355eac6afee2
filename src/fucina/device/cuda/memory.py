"""Memory on the GPU, and the pinned memory that copies to and from it pass through."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from cuda.bindings import driver as cu

from fucina.device.buffer import Array, round_up
from fucina.device.cuda.driver import Context, checked
from fucina.errors import CapacityError
from fucina.sizes import format_bytes

_COMMIT_BYTES = 32 << 20
"""Mapping takes as long as a decoding step, so reserved memory grows by this much at least."""


class DeviceMemory:
    """An allocation that starts as zeros."""

    def __init__(self, context: Context, stream: Any, nbytes: int) -> None:
        with _explaining_shortage(nbytes):
            self.address = int(checked(cu.cuMemAlloc(max(nbytes, 1))))
        self.nbytes = nbytes
        context.release_with(self, _free, self.address)
        checked(cu.cuMemsetD8Async(self.address, 0, max(nbytes, 1), stream))


class ReservedMemory:
    """A range of addresses, of which a growing first part has memory behind it."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = cu.CUmemAccessDesc()
        self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = int(context.device)
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granule = int(checked(cu.cuMemGetAllocationGranularity(self._properties, least)))
        self.nbytes = round_up(max(nbytes, 1), self._granule)
        with _explaining_shortage(nbytes):
            self.address = int(checked(cu.cuMemAddressReserve(self.nbytes, 0, 0, 0)))
        self._ends = [0]  # Where each mapped piece ends, and the next begins.
        context.release_with(self, _unmap, self.address, self.nbytes, self._ends)

    def commit(self, end: int, stream: Any) -> None:
        start = self._ends[-1]
        if end <= start:
            return
        size = min(round_up(max(end - start, _COMMIT_BYTES), self._granule), self.nbytes - start)
        with _explaining_shortage(size):
            piece = checked(cu.cuMemCreate(size, self._properties, 0))
        try:
            checked(cu.cuMemMap(self.address + start, size, 0, piece, 0))
        finally:
            cu.cuMemRelease(piece)  # From here on, the mapping keeps it.
        self._ends.append(start + size)
        checked(cu.cuMemSetAccess(self.address + start, size, [self._access], 1))
        checked(cu.cuMemsetD8Async(self.address + start, 0, size, stream))


class Staging:
    """Two pinned halves: the host fills one while the GPU still copies from the other."""

    HALF_BYTES = 8 << 20

    def __init__(self, context: Context, stream: Any) -> None:
        self._stream = stream
        self._address = int(checked(cu.cuMemHostAlloc(2 * self.HALF_BYTES, 0)))
        self._drained = [_untimed_event(), _untimed_event()]
        self._half = self._used = 0
        context.release_with(self, _free_pinned, self._address, self._drained)

    def upload(self, target: int, source: int, nbytes: int) -> None:
        for offset, size, pinned in self._pieces(nbytes):
            ctypes.memmove(pinned, source + offset, size)
            checked(cu.cuMemcpyHtoDAsync(target + offset, pinned, size, self._stream))

    def download(self, target: int, source: int, nbytes: int) -> None:
        for offset, size, pinned in self._pieces(nbytes):
            checked(cu.cuMemcpyDtoHAsync(pinned, source + offset, size, self._stream))
            checked(cu.cuStreamSynchronize(self._stream))
            ctypes.memmove(target + offset, pinned, size)

    def _pieces(self, nbytes: int) -> Iterator[tuple[int, int, int]]:
        """Yield the offset and size of each piece of a copy, and pinned bytes free for it."""
        for offset in range(0, nbytes, self.HALF_BYTES):
            size = min(nbytes - offset, self.HALF_BYTES)
            if self._used + size > self.HALF_BYTES:
                checked(cu.cuEventRecord(self._drained[self._half], self._stream))
                self._half, self._used = 1 - self._half, 0
                checked(cu.cuEventSynchronize(self._drained[self._half]))
            pinned = self._address + self._half * self.HALF_BYTES + self._used
            self._used += round_up(size, 64)
            yield offset, size, pinned


class Mailbox:
    """Pinned memory for a small copy from the GPU, which can be awaited apart from later work."""

    BYTES = 4096

    def __init__(self, context: Context) -> None:
        self._context = context
        self._address = int(checked(cu.cuMemHostAlloc(self.BYTES, 0)))
        self._filled = _untimed_event()
        context.release_with(self, _free_pinned, self._address, [self._filled])

    def request(self, source: int, nbytes: int, stream: Any) -> None:
        checked(cu.cuMemcpyDtoHAsync(self._address, source, nbytes, stream))
        checked(cu.cuEventRecord(self._filled, stream))

    def collect(self, array: Array) -> Array:
        self._context.enter()
        checked(cu.cuEventSynchronize(self._filled))
        ctypes.memmove(array.ctypes.data, self._address, array.nbytes)
        return array


def free_bytes() -> int:
    return int(checked(cu.cuMemGetInfo())[0])


@contextmanager
def _explaining_shortage(nbytes: int) -> Iterator[None]:
    try:
        yield
    except (CapacityError, OverflowError) as error:
        raise CapacityError(
            f"Could not allocate {format_bytes(nbytes)} of GPU memory; "
            f"{format_bytes(free_bytes())} are free."
        ) from error


def _untimed_event() -> Any:
    return checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def _free(address: int) -> None:
    cu.cuCtxSynchronize()  # Queued work may still use it.
    cu.cuMemFree(address)


def _unmap(address: int, nbytes: int, ends: list[int]) -> None:
    cu.cuCtxSynchronize()
    for start, end in pairwise(ends):
        cu.cuMemUnmap(address + start, end - start)
    cu.cuMemAddressFree(address, nbytes)


def _free_pinned(address: int, events: list[Any]) -> None:
    cu.cuCtxSynchronize()
    cu.cuMemFreeHost(address)
    for event in events:
        cu.cuEventDestroy(event)
