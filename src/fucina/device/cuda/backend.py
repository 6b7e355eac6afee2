"""The CUDA device: one stream, on which copies and graphs run in the order they are asked."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import DTypeLike

from fucina.device.base import Program
from fucina.device.buffer import Array, Buffer, Memory, Shape
from fucina.device.cuda import memory
from fucina.device.cuda.clock import Clock
from fucina.device.cuda.compiler import Nvrtc
from fucina.device.cuda.driver import Context, Stream, checked
from fucina.device.cuda.gpu import Gpu
from fucina.device.cuda.program import CudaProgram, Node
from fucina.device.kernel import Launch


class CudaDevice(Gpu):
    asynchronous = True

    def __init__(self, hopper: bool = True, shared_bytes: int | None = None) -> None:
        super().__init__()
        self._context = context = Context()
        self.name, self.driver = context.name, context.driver
        self.capability = context.capability
        self.multiprocessors = context.query("MULTIPROCESSOR_COUNT")
        most_shared = context.query("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.shared_bytes = min(most_shared, shared_bytes or most_shared)
        self.hopper = hopper and self.capability >= (9, 0)
        self.compiler = Nvrtc(self.capability, self.hopper)

        self._stream = Stream(context)
        self._clock = Clock(self._stream)
        with self._stream as stream:
            self._staging = memory.Staging(context, stream)
        self._idle_mailboxes: list[memory.Mailbox] = []

    def reserve(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        if not self._context.query("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
            return self.allocate(shape, dtype)
        element = np.dtype(dtype)
        with self._stream:
            addresses = memory.ReservedMemory(self._context, math.prod(shape) * element.itemsize)
        return Buffer(addresses, 0, shape, element)

    def commit(self, buffer: Buffer) -> None:
        if isinstance(buffer.memory, memory.ReservedMemory):
            with self._stream as stream:
                buffer.memory.commit(buffer.offset + buffer.nbytes, stream)

    def read_later(self, buffer: Buffer) -> Callable[[], Array]:
        if not 0 < buffer.nbytes <= memory.Mailbox.BYTES:
            return super().read_later(buffer)
        idle = self._idle_mailboxes
        with self._stream as stream:
            mailbox = idle.pop() if idle else memory.Mailbox(self._context)
            mailbox.request(buffer.address, buffer.nbytes, stream)
        collect = partial(mailbox.collect, np.empty(buffer.shape, buffer.dtype))
        weakref.finalize(collect, idle.append, mailbox)
        return self.trace.waiting(collect) if self.trace and self.trace.on else collect

    def timestamp(self) -> Callable[[], float]:
        return partial(self._clock.date, self._clock.mark())

    def bus_id(self) -> str:
        return self._context.bus_id()

    def free_bytes(self) -> int:
        with self._stream:
            return memory.free_bytes()

    def synchronize(self) -> None:
        with self._stream as stream:
            checked(cu.cuStreamSynchronize(stream))

    def close(self) -> None:
        self._stream.close()

    def _allocate(self, nbytes: int) -> Memory:
        with self._stream as stream:
            return memory.DeviceMemory(self._context, stream, nbytes)

    def _write(self, buffer: Buffer, array: Array) -> None:
        with self._stream:
            self._staging.upload(buffer.address, array.ctypes.data, array.nbytes)

    def _read(self, array: Array, buffer: Buffer) -> None:
        with self._stream:
            self._staging.download(array.ctypes.data, buffer.address, array.nbytes)

    def _copy(self, target: Buffer, source: Buffer) -> None:
        with self._stream as stream:
            checked(cu.cuMemcpyDtoDAsync(target.address, source.address, source.nbytes, stream))

    def _load(self, binary: Path, name: str) -> Any:
        attributes = cu.CUfunction_attribute
        image = np.fromfile(binary, np.uint8)
        with self._stream:
            module = checked(cu.cuModuleLoadData(image.ctypes.data))
            self._context.release_with(self, cu.cuModuleUnload, module)
            function = checked(cu.cuModuleGetFunction(module, name.encode()))
            static = checked(
                cu.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            )
            dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(function, dynamic, self.shared_bytes - static))
        return function

    def _record(self, launches: Sequence[Launch], functions: Sequence[Any]) -> Program:
        nodes = [
            Node(
                launch,
                function,
                self._blocks(launch),
                self.hopper and bool(launch.kernel.constants.get("STARTS_EARLY")),
            )
            for launch, function in zip(launches, functions, strict=True)
        ]
        return CudaProgram(self._stream, self._clock, nodes)
