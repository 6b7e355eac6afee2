"""A GPU that is not there: it compiles kernels with NVRTC, and runs none of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fucina.device import Launch, Program
from fucina.device.cpu.memory import HostDevice
from fucina.device.cuda import Gpu
from fucina.errors import DeviceError
from fucina.extras import needing


class _Unrun(Program):
    def replay(self) -> None:
        pass

    def time(self, repeats: int = 1) -> float:
        return sum(self.time_launches())

    def time_launches(self) -> list[float]:
        raise DeviceError("Kernels that were only compiled cannot be timed.")


class CompileOnly(Gpu, HostDevice):
    """It has the dimensions of an H100."""

    name = "none; compiled for sm_90"
    runs_kernels = False
    multiprocessors, shared_bytes, capability, hopper = 132, 227 << 10, (9, 0), True

    def __init__(self) -> None:
        super().__init__()
        with needing("cuda", "Compiling for CUDA", DeviceError):
            from fucina.device.cuda.compiler import Nvrtc
        self.compiler = Nvrtc(self.capability, self.hopper)

    def close(self) -> None:
        pass

    def _load(self, binary: Path, name: str) -> None:
        pass

    def _record(self, launches: Sequence[Launch], functions: Sequence[Any]) -> Program:
        for launch in launches:
            self._blocks(launch)
        return _Unrun(launches)
