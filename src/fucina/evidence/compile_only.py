"""A GPU that is not there: it compiles kernels with NVRTC, and runs none of them."""

import ctypes
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fucina.device import Buffer, Launch, Program, host
from fucina.device.buffer import Array, Memory
from fucina.device.cpu.backend import HostMemory
from fucina.device.cuda import Gpu
from fucina.errors import DeviceError


class _Unrun(Program):
    def replay(self) -> None:
        pass

    def time(self, repeats: int = 1) -> float:
        return sum(self.time_launches())

    def time_launches(self) -> list[float]:
        raise DeviceError("Kernels that were only compiled cannot be timed.")


class CompileOnly(Gpu):
    """It has the dimensions of an H100."""

    name = "none; compiled for sm_90"
    runs_kernels = False
    multiprocessors, shared_bytes, capability, hopper = 132, 227 << 10, (9, 0), True

    def __init__(self) -> None:
        super().__init__()
        try:
            from fucina.device.cuda.compiler import Nvrtc
        except ImportError as error:
            raise DeviceError(
                "NVRTC is not installed. Run `pip install 'fucina[cuda]'`."
            ) from error
        self.compiler = Nvrtc(self.capability, self.hopper)

    def map_file(self, path: Path) -> Buffer:
        return self.upload(np.fromfile(path, np.uint8))

    def free_bytes(self) -> int:
        return host.available_memory()

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _allocate(self, nbytes: int) -> Memory:
        return HostMemory(mmap.mmap(-1, max(nbytes, 1), access=mmap.ACCESS_COPY))

    def _write(self, buffer: Buffer, array: Array) -> None:
        ctypes.memmove(buffer.address, array.ctypes.data, array.nbytes)

    def _read(self, array: Array, buffer: Buffer) -> None:
        ctypes.memmove(array.ctypes.data, buffer.address, array.nbytes)

    def _copy(self, target: Buffer, source: Buffer) -> None:
        ctypes.memmove(target.address, source.address, source.nbytes)

    def _load(self, binary: Path, name: str) -> None:
        pass

    def _record(self, launches: Sequence[Launch], functions: Sequence[Any]) -> Program:
        for launch in launches:
            self._blocks(launch)
        return _Unrun(launches)
