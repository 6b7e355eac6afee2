"""Memory, loading and replay on the CPU."""

import ctypes
import os
import platform
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fucina.device import cache, host
from fucina.device.base import Program
from fucina.device.buffer import Array
from fucina.device.cpu.compiler import CCompiler
from fucina.device.cpu.memory import HostDevice
from fucina.device.kernel import Launch
from fucina.errors import DeviceError, InputError

MAX_THREADS = 256


class ThreadPool:
    """The native pool of `pool.c`. The thread that runs a command list is one of its members."""

    def __init__(self, compiler: CCompiler, threads: int) -> None:
        source = compiler.include_dir / "pool.c"
        self._library = _open_library(cache.build(compiler, source, '#include "pool.c"\n'))
        self._library.pool_create.restype = ctypes.c_void_p
        self._threads = threads
        self._start()

    def _start(self) -> None:
        self._handle = ctypes.c_void_p(self._library.pool_create(self._threads))
        if not self._handle:
            raise DeviceError(f"The system refused to start {self._threads} threads. Use fewer.")
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._stop = weakref.finalize(self, _destroy, self._library, self._handle, self._owner)
        self._stop.atexit = False  # A daemon thread may still be inside a command list.

    def run(self, commands: ctypes.c_void_p, count: int, seconds: Array | None = None) -> None:
        if self._owner != os.getpid():  # A forked child inherits no threads.
            self._start()
        with self._lock:
            if not self._stop.alive:
                raise DeviceError("The device has been closed.")
            times = None if seconds is None else ctypes.c_void_p(seconds.ctypes.data)
            self._library.pool_run(self._handle, commands, count, times)

    def close(self) -> None:
        with self._lock:
            self._stop()


class CpuProgram(Program):
    def __init__(self, pool: ThreadPool, launches: Sequence[Launch], functions: Sequence[int]):
        super().__init__(launches)
        self._pool = pool
        self._operands = [np.frombuffer(launch.pack(), np.uint64).copy() for launch in launches]
        pairs = zip(functions, self._operands, strict=True)
        self._table = np.array([(f, operands.ctypes.data) for f, operands in pairs], np.uintp)
        self._commands = ctypes.c_void_p(self._table.ctypes.data)

    def replay(self) -> None:
        self._pool.run(self._commands, len(self.launches))

    def time(self, repeats: int = 1) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            self.replay()
        return (time.perf_counter() - start) / repeats

    def time_launches(self) -> list[float]:
        seconds = np.zeros(len(self.launches))
        self._pool.run(self._commands, len(self.launches), seconds)
        return [float(value) for value in seconds]


class CpuDevice(HostDevice):
    backend = "cpu"
    compiler: CCompiler

    def __init__(self, threads: int | None = None, compiler: CCompiler | None = None) -> None:
        super().__init__()
        if threads is None:
            threads = min(host.usable_cores(), MAX_THREADS)
        if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
            raise InputError(f"threads must be between 1 and {MAX_THREADS}, not {threads!r}.")
        self.threads = threads = int(threads)
        self.compiler = compiler or CCompiler()
        self.name = f"{self.hardware}, {threads} thread{'s' * (threads > 1)}"
        self.driver = f"{platform.system()} {platform.machine()}"
        self._pool = ThreadPool(self.compiler, threads)

    @property
    def hardware(self) -> str:
        return f"{host.processor_name()}, {self.compiler.instruction_set}"

    @property
    def standing(self) -> str:
        """What has run, what has only been emulated, and what has only been compiled."""
        return self.compiler.target.standing()

    def close(self) -> None:
        self._pool.close()

    def _load(self, binary: Path, name: str) -> int | None:
        # ctypes never unloads a library, so the address stays good.
        return ctypes.cast(_open_library(binary)[name], ctypes.c_void_p).value

    def _record(self, launches: Sequence[Launch], functions: Sequence[int]) -> Program:
        return CpuProgram(self._pool, launches, functions)


def _open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        raise DeviceError(
            f"Could not load a compiled kernel: {error}. If that disk forbids running code, "
            "set FUCINA_HOME to a folder on another."
        ) from error


def _destroy(library: ctypes.CDLL, handle: ctypes.c_void_p, owner: int) -> None:
    if owner == os.getpid():
        library.pool_destroy(handle)
