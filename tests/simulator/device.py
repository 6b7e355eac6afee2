"""A device that compiles `.cu` files as host C++, against the `kernel.h` beside this file."""

import ctypes
import mmap
import os
import subprocess
import threading
import time
from dataclasses import replace
from functools import cache as once
from pathlib import Path
from types import SimpleNamespace

from fucina.device import Program, cache
from fucina.device.cpu.memory import HostDevice
from fucina.device.cuda import Gpu
from fucina.errors import DeviceError

_FLAGS = "-std=c++17 -O1 -march=native -fPIC -shared -w -fno-strict-aliasing -fno-math-errno"
_FLAGS += " -fno-exceptions -fno-threadsafe-statics -fvisibility=hidden -U_FORTIFY_SOURCE"
_KERNEL_FLAGS = "-fsanitize=alignment,bounds -nostdlib -lm -lc -lgcc"
_ONE_LAUNCH_AT_A_TIME = threading.Lock()


class KernelFaultError(AssertionError):
    """A kernel did what a GPU would trap or hang on."""


class HostCompiler:
    include_dir = Path(__file__).parent
    suffix = ".so"

    def __init__(self, flags):
        self._program, self._flags = os.environ.get("CXX", "c++"), flags.split()
        macros = _run([self._program, "-march=native", "-dM", "-E", "-x", "c++", os.devnull])
        self.identity = f"{flags}\n{sorted(macros.splitlines())}"

    def compile(self, text, include_dirs, output):
        includes = [f"-I{folder}" for folder in include_dirs]
        if "} Operands;" in text:
            text += "SIMULATOR_ENTRY\n"
        _run([self._program, *includes, "-x", "c++", "-", *self._flags, "-o", output], text)


class SimulatedProgram(Program):
    def __init__(self, launches, calls):
        super().__init__(launches)
        self.calls = calls

    def replay(self):
        self.time_launches()

    def time(self, repeats=1):
        return sum(sum(self.time_launches()) for _ in range(repeats)) / repeats

    def time_launches(self):
        seconds = []
        for launch, call in zip(self.launches, self.calls, strict=True):
            start = time.perf_counter()
            with _ONE_LAUNCH_AT_A_TIME:
                if fault := _scheduler().simulate(*call):
                    raise KernelFaultError(f"{launch.kernel.name}: {fault.decode()}")
            seconds.append(time.perf_counter() - start)
        return seconds


class SimulatedCuda(Gpu, HostDevice):
    name = "CUDA simulator"

    def __init__(self, multiprocessors=2, hopper=False):
        super().__init__()
        self.multiprocessors, self.hopper = multiprocessors, hopper
        self.capability, self.shared_bytes = ((9, 0), 227 << 10) if hopper else ((8, 9), 99 << 10)
        self.compiler = HostCompiler(f"{_FLAGS} {_KERNEL_FLAGS}")

    def check_start(self, launch, readable):
        """Run a launch up to its wait for earlier ones, with only these operands in reach."""
        size = max(buffer.offset + buffer.nbytes for buffer in launch.buffers.values())
        with mmap.mmap(-1, size) as pages:
            address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), size, 0) == 0
            nowhere = SimpleNamespace(address=address, nbytes=size)
            buffers = {
                name: buffer if name in readable else replace(buffer, memory=nowhere)
                for name, buffer in launch.buffers.items()
            }
            (call,) = self.record([replace(launch, buffers=buffers)]).calls
            with _ONE_LAUNCH_AT_A_TIME:
                if fault := _scheduler().simulate_start(*call):
                    raise KernelFaultError(f"{launch.kernel.name}: {fault.decode()}")

    def close(self):
        pass

    def _load(self, binary, name):
        _scheduler()
        library = ctypes.CDLL(str(binary))
        return library[name], library.simulator_entry

    def _record(self, launches, functions):
        calls = []
        for launch, (kernel, entry) in zip(launches, functions, strict=True):
            grid = launch.grid
            sizes = (*self._blocks(launch), grid.threads, grid.shared_bytes, self.shared_bytes)
            calls.append((entry, kernel, launch.pack(), (ctypes.c_uint * len(sizes))(*sizes)))
        return SimulatedProgram(launches, calls)


@once
def _scheduler():
    source = HostCompiler.include_dir / "scheduler.cpp"
    binary = cache.build(HostCompiler(_FLAGS), source, f'#include "{source.name}"\n')
    library = ctypes.CDLL(str(binary), ctypes.RTLD_GLOBAL)
    library.simulate.restype = library.simulate_start.restype = ctypes.c_char_p
    return library


def _run(command, text=""):
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise DeviceError(f"{command[0]} failed:\n{result.stderr[:4000]}")
    return result.stdout
