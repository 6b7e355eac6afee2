"""The WebGPU device."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import wgpu
from numpy.typing import DTypeLike

from fucina.device.base import Program
from fucina.device.buffer import ALIGNMENT, Array, Buffer, Memory, Shape, round_up
from fucina.device.kernel import Kernel, Launch
from fucina.device.webgpu import heaps, native
from fucina.device.webgpu.adapter import describe, is_software
from fucina.device.webgpu.binder import MARGIN, Binder
from fucina.device.webgpu.clock import Clock
from fucina.device.webgpu.gpu import FEATURES, WORKGROUP_BYTES, WebGpu
from fucina.device.webgpu.memory import GpuMemory, Stretch
from fucina.device.webgpu.program import WebGpuProgram
from fucina.device.webgpu.queue import TRANSFER_BYTES, WORD, Queue
from fucina.errors import CapacityError, DeviceError
from fucina.sizes import format_bytes

_LARGEST_PIECE = 2**32 - 2**22
"""Drivers that claim larger buffers cannot all allocate them."""
_MOST_METAL_THREADS = 256
"""Metal allows a kernel fewer threads as it needs more registers, and `wgpu` does not check."""


class WebGpuDevice(WebGpu):
    asynchronous = True

    def __init__(
        self, adapter: Any, without: Collection[str] = (), piece_bytes: int = _LARGEST_PIECE
    ) -> None:
        super().__init__()
        self.name, self.software = describe(adapter), is_software(adapter)
        self.shares_memory = heaps.is_shared(adapter.info)
        self.api = adapter.info["backend_type"]
        self.driver = f"{self.api} {adapter.info['description']}".strip()
        self.features = frozenset(
            ours
            for ours, its in FEATURES.items()
            if its in adapter.features and ours not in without
        )
        if (shared := adapter.limits["max-compute-workgroup-storage-size"]) < WORKGROUP_BYTES:
            raise DeviceError(
                f"{self.name} has {shared:,} bytes of workgroup memory, "
                f"and fucina's kernels need {WORKGROUP_BYTES:,}."
            )
        self.lanes = native.subgroup_sizes(adapter)
        try:
            handle = adapter.request_device_sync(
                required_features=[FEATURES[feature] for feature in self.features]
            )
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"Could not open {self.name}: {error}") from error
        piece_bytes = min(piece_bytes, handle.limits["max-buffer-size"])
        self.piece_bytes = piece_bytes - piece_bytes % ALIGNMENT
        bindable = min(self.piece_bytes, handle.limits["max-storage-buffer-binding-size"])
        self.largest_operand = bindable - 3 * MARGIN
        self.most_threads = handle.limits["max-compute-invocations-per-workgroup"]
        if self.api == "Metal":
            self.most_threads = min(self.most_threads, _MOST_METAL_THREADS)
        self._queue = Queue(handle, heaps.usable_bytes(adapter.info))
        self._clock = Clock(self._queue, "timestamps" in self.features)
        self._binder = Binder(self._queue)

    @property
    def toolchain(self) -> str:
        return f"wgpu {wgpu.__version__} for {self.api}, with {', '.join(sorted(self.features))}"

    def reserve(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        element = np.dtype(dtype)
        memory = self._allocate(math.prod(shape) * element.itemsize, reserved=True)
        return Buffer(memory, 0, shape, element)

    def commit(self, buffer: Buffer) -> None:
        with self._queue:
            _memory(buffer).commit(buffer.offset + buffer.nbytes)

    def read_later(self, buffer: Buffer) -> Callable[[], Array]:
        array = np.empty(buffer.shape, buffer.dtype)
        with self._queue as queue:
            requests = [queue.request(*part) for part in _transfers(buffer, array)]

        def collect() -> Array:
            for request in requests:
                request()
            return array

        return self.trace.waiting(collect) if self.trace and self.trace.on else collect

    def timestamp(self) -> Callable[[], float]:
        with self._queue:
            return self._clock.mark()

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """A pipeline depends on its launch, so `record` compiles it. Drivers have a cache."""

    def free_bytes(self) -> int:
        with self._queue as queue:
            return max(queue.capacity - queue.allocated, 0)

    def synchronize(self) -> None:
        with self._queue as queue:
            queue.synchronize()

    def close(self) -> None:
        self.synchronize()

    def _allocate(self, nbytes: int, reserved: bool = False) -> Memory:
        if nbytes > self._queue.capacity:
            raise CapacityError(
                f"Could not allocate {format_bytes(nbytes)} of GPU memory; "
                f"{format_bytes(self.free_bytes())} are free."
            )
        with self._queue as queue:
            return GpuMemory(queue, nbytes, self.piece_bytes, reserved)

    def _write(self, buffer: Buffer, array: Array) -> None:
        with self._queue as queue:
            for target, offset, data in _transfers(buffer, array):
                if (skipped := offset % WORD) or len(data) % WORD:
                    offset -= skipped
                    words = queue.read(target, offset, round_up(skipped + len(data), WORD))
                    words[skipped : skipped + len(data)] = data
                    data = words
                queue.write(target, offset, data)

    def _read(self, array: Array, buffer: Buffer) -> None:
        with self._queue as queue:
            for part in _transfers(buffer, array):
                queue.request(*part)()

    def _copy(self, target: Buffer, source: Buffer) -> None:
        if any(value % WORD for value in (target.offset, source.offset, source.nbytes)):
            self._read(data := np.empty(source.nbytes, np.uint8), source)
            self._write(target, data)
            return
        with self._queue as queue:
            self.commit(source)
            start = source.offset
            for buffer, to, nbytes in _stretches(target):
                for part in _memory(source).stretches(start, nbytes):
                    queue.copy(buffer, to, *part)
                    to += part.nbytes
                start += nbytes

    def _record(self, launches: Sequence[Launch], functions: Sequence[None]) -> Program:
        return WebGpuProgram(self._queue, self._clock, partial(self._binder.bind, self), launches)


def _memory(buffer: Buffer) -> GpuMemory:
    assert isinstance(buffer.memory, GpuMemory)
    return buffer.memory


def _stretches(buffer: Buffer) -> Iterator[Stretch]:
    _memory(buffer).commit(buffer.offset + buffer.nbytes)
    return _memory(buffer).stretches(buffer.offset, buffer.nbytes)


def _transfers(buffer: Buffer, array: Array) -> Iterator[tuple[Any, int, Array]]:
    """Cut a view into parts that one copy can carry: where each lies, and its bytes of `array`."""
    data, done = array.reshape(-1).view(np.uint8), 0
    for handle, offset, nbytes in _stretches(buffer):
        for start in range(0, nbytes, TRANSFER_BYTES):
            end = min(start + TRANSFER_BYTES, nbytes)
            yield handle, offset + start, data[done + start : done + end]
        done += nbytes
