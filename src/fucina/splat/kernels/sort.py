"""A stable radix sort of keys with values, whose count stays on the device."""

from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from fucina.device import Buffer, Device
from fucina.device.buffer import Array, Shape, ceil_div
from fucina.splat.kernels import contracts
from fucina.splat.kernels.launcher import Launcher, over_blocks
from fucina.splat.kernels.variants import HOST_SCAN
from fucina.splat.kernels.work import Work


class Allocator(Protocol):
    """A device, or the harness that guards its buffers. A new buffer may hold anything."""

    def allocate(self, shape: Shape, dtype: DTypeLike) -> Buffer: ...
    def upload(self, array: Array) -> Buffer: ...


class Keyed(NamedTuple):
    keys: Buffer
    values: Buffer

    @classmethod
    def allocate(cls, memory: Allocator, capacity: int) -> "Keyed":
        return cls(memory.allocate((capacity,), np.uint32), memory.allocate((capacity,), np.int32))


class RadixSort:
    """Sorts `unsorted` by the low `bits` of its keys into `sorted`, which may be the same."""

    def __init__(
        self, memory: Allocator, launcher: Launcher, capacity: int, bits: int, chunk: int
    ) -> None:
        self._launcher, digits = launcher, 1 << launcher.shapes.digit_bits
        self._sides = [Keyed.allocate(memory, capacity) for _ in range(2)]
        self._passes = ceil_div(bits, launcher.shapes.digit_bits)
        self._chunk = chunk
        self._digit_counts = memory.allocate((digits, ceil_div(capacity, chunk)), np.int32)
        self._digit_totals = memory.allocate((digits,), np.int32)
        self.unsorted = self._sides[0]
        self.sorted = self._sides[self._passes % 2]

    def work(self, count: Buffer) -> list[Work]:
        digits, chunks = self._digit_counts.shape
        count_digits, scan_digits, scatter_digits = (
            self._launcher.kernel(contract, DIGITS=digits, CHUNK=self._chunk)
            for contract in (
                contracts.COUNT_DIGITS,
                contracts.SCAN_DIGITS,
                contracts.SCATTER_DIGITS,
            )
        )
        common = {"count": count, "digit_counts": self._digit_counts}
        scan: Work = over_blocks(scan_digits, digits, **common, digit_totals=self._digit_totals)
        if self._launcher.choices["sort"] == "host":
            scan = partial(self._scan_on_host, count)
        work: list[Work] = []
        for index in range(self._passes):
            source, target = self._sides[index % 2], self._sides[1 - index % 2]
            shift = index * self._launcher.shapes.digit_bits
            work += [
                over_blocks(count_digits, chunks, **common, keys=source.keys, shift=shift),
                scan,
                over_blocks(
                    scatter_digits,
                    chunks,
                    **common,
                    keys=source.keys,
                    values=source.values,
                    digit_totals=self._digit_totals,
                    sorted_keys=target.keys,
                    sorted_values=target.values,
                    shift=shift,
                ),
            ]
        return work

    def _scan_on_host(self, count: Buffer, device: Device) -> None:
        with device.section(HOST_SCAN):
            chunks = ceil_div(int(device.read(count)[0]), self._chunk)
            counts = device.read(self._digit_counts)
            used = counts[:, :chunks]
            device.write(self._digit_totals, used.sum(axis=1, dtype=np.int32))
            used[:] = used.cumsum(axis=1, dtype=np.int32) - used
            device.write(self._digit_counts, counts)
