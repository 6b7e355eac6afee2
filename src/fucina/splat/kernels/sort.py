"""A stable radix sort of keys with values, whose count stays on the device."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from fucina.device import Buffer, Launch
from fucina.device.buffer import Array, Shape, ceil_div
from fucina.splat.kernels import contracts
from fucina.splat.kernels.launcher import DIGITS, Launcher, over_blocks
from fucina.splat.kernels.layout import DIGIT_BITS


class Allocator(Protocol):
    """A device, or the harness that guards its buffers. A new buffer may hold anything."""

    def allocate(self, shape: Shape, dtype: DTypeLike) -> Buffer: ...
    def upload(self, array: Array) -> Buffer: ...


class Keyed(NamedTuple):
    keys: Buffer
    values: Buffer


class RadixSort:
    """Sorts `unsorted` by the low `bits` of its keys into `sorted`, which may be the same."""

    def __init__(self, memory: Allocator, capacity: int, bits: int, chunk: int) -> None:
        self._sides = [
            Keyed(memory.allocate((capacity,), np.uint32), memory.allocate((capacity,), np.int32))
            for _ in range(2)
        ]
        self._passes = ceil_div(bits, DIGIT_BITS)
        self._chunk = chunk
        self._digit_counts = memory.allocate((DIGITS, ceil_div(capacity, chunk)), np.int32)
        self._digit_totals = memory.allocate((DIGITS,), np.int32)
        self.unsorted = self._sides[0]
        self.sorted = self._sides[self._passes % 2]

    def launches(self, launcher: Launcher, count: Buffer) -> list[Launch]:
        count_digits, scan_digits, scatter_digits = (
            launcher.kernel(contract, DIGITS=DIGITS, CHUNK=self._chunk)
            for contract in (
                contracts.COUNT_DIGITS,
                contracts.SCAN_DIGITS,
                contracts.SCATTER_DIGITS,
            )
        )
        chunks = self._digit_counts.shape[1]
        common = {"count": count, "digit_counts": self._digit_counts}
        launches = []
        for index in range(self._passes):
            source, target = self._sides[index % 2], self._sides[1 - index % 2]
            shift = index * DIGIT_BITS
            launches += [
                over_blocks(count_digits, chunks, **common, keys=source.keys, shift=shift),
                over_blocks(scan_digits, DIGITS, **common, digit_totals=self._digit_totals),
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
        return launches
