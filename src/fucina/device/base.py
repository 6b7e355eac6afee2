"""The interface that every backend implements."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from fucina.device import cache
from fucina.device.buffer import Array, Buffer, Memory, Shape
from fucina.device.host import usable_cores
from fucina.device.kernel import Kernel, Launch
from fucina.device.trace import Later, Trace
from fucina.errors import StorageError
from fucina.progress import progress

_FILE_PIECE_BYTES = 8 << 20


class Program(ABC):
    """Launches recorded once. It keeps their buffers alive."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = tuple(launches)

    @abstractmethod
    def replay(self) -> None:
        """Run the launches in order, by one native call that may return before they finish."""

    @abstractmethod
    def time(self, repeats: int = 1) -> float:
        """Replay `repeats` times, wait, and return the device's mean seconds for one replay."""

    @abstractmethod
    def time_launches(self) -> list[float]:
        """Run the launches once, wait, and return the seconds that each took."""

    def replay_timed(self) -> Later:
        """Replay, and note when each launch runs. A backend that can, returns without waiting."""
        start = time.perf_counter()
        seconds = self.time_launches()
        return lambda: list(pairwise(accumulate(seconds, initial=start)))


class _TracedProgram(Program):
    def __init__(self, program: Program, trace: Trace) -> None:
        super().__init__(program.launches)
        self._program, self._trace = program, trace

    def replay(self) -> None:
        if not self._trace.on:
            self._program.replay()
            return
        with self._trace.host("call", "replay"):
            self._trace.add_replay(self.launches, self._program.replay_timed())

    def time(self, repeats: int = 1) -> float:
        return self._program.time(repeats)

    def time_launches(self) -> list[float]:
        return self._program.time_launches()


class Device(ABC):
    """A processor with memory. Its copies and replays take effect in the order they are asked."""

    backend: str
    """`cpu`, `cuda` or `webgpu`."""
    name: str
    """The hardware, as its maker names it."""
    compiler: cache.Compiler
    asynchronous = False
    """Whether a replay returns at once, and runs while the host goes on."""
    driver: str | None = None
    """What runs the kernels, with its version. Only real hardware has one; a simulator has none."""
    runs_kernels = True
    """False where kernels are only compiled."""
    software = False
    """Whether it is a GPU's interface with only the CPU behind it, as lavapipe is."""
    shares_memory = False
    """Whether it is a GPU whose memory is taken from the host's."""
    largest_operand = 2**62
    """The most bytes that a kernel can be given in one buffer."""
    piece_bytes = 2**62
    """An allocation is cut into pieces of this size. A buffer that a kernel is given across a cut
    takes its size once more."""
    variants: Sequence[str] = ()
    """The `--variant` flags that it was opened with, for whatever job runs on it."""
    trace: Trace | None = None
    """While it is on, it logs copies, sections, and the programs recorded since it was set."""

    def __init__(self) -> None:
        self._functions: dict[tuple[Path, str], Any] = {}

    @property
    def hardware(self) -> str:
        """The name, without any setting of this process."""
        return self.name

    @property
    def standing(self) -> str:
        """What of this backend has run, where a user should know of something that has not."""
        return ""

    @property
    def on_host(self) -> bool:
        """Whether its kernels run on the host's own cores."""
        return self.backend == "cpu" or self.software

    @property
    def toolchain(self) -> str:
        """All that decides a kernel's code, apart from its sources."""
        return self.compiler.identity

    def allocate(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        """Return a buffer of zeros."""
        element = np.dtype(dtype)
        return Buffer(self._allocate(math.prod(shape) * element.itemsize), 0, shape, element)

    def reserve(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        """Return a buffer that takes no memory until `commit` makes its first part usable."""
        return self.allocate(shape, dtype)

    def commit(self, buffer: Buffer) -> None:  # noqa: B027
        """Make a reserved buffer usable up to the end of this view. New parts hold zeros."""

    def upload(self, array: Array) -> Buffer:
        buffer = self.allocate(array.shape, array.dtype)
        self.write(buffer, array)
        return buffer

    def write(self, buffer: Buffer, array: Array) -> None:
        """Copy `array` into a buffer of its shape and type. The array may change right after."""
        if (array.shape, array.dtype) != (buffer.shape, buffer.dtype):
            raise ValueError(
                f"{array.dtype}{list(array.shape)} does not fit {buffer.dtype}{list(buffer.shape)}"
            )
        if buffer.nbytes:
            with self._copying("upload", buffer):
                self._write(buffer, np.ascontiguousarray(array))

    def read(self, buffer: Buffer) -> Array:
        """Wait for the work asked so far, and return a copy of the buffer."""
        array = np.empty(buffer.shape, buffer.dtype)
        if buffer.nbytes:
            with self._copying("download", buffer):
                self._read(array, buffer)
        return array

    def read_later(self, buffer: Buffer) -> Callable[[], Array]:
        """Ask for a copy of a small buffer. The function waits for it, and not for later work."""
        array = self.read(buffer)
        return lambda: array

    def copy(self, target: Buffer, source: Buffer) -> None:
        if target.nbytes != source.nbytes or target.overlaps(source):
            raise ValueError("a copy needs separate buffers of one size")
        if target.nbytes:
            with self._copying("copy", target):
                self._copy(target, source)

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """Load kernels from the compile cache; those that it lacks are compiled side by side."""
        wanted = {(kernel.source, kernel.text): kernel for kernel in kernels}
        paths = {
            key: cache.locate(self.compiler, kernel.source, kernel.text)
            for key, kernel in wanted.items()
            if key not in self._functions
        }
        if missing := [key for key, path in paths.items() if not cache.holds(path)]:
            with (
                progress("Compiling kernels", len(missing)) as advance,
                ThreadPoolExecutor(usable_cores()) as pool,
            ):
                for _ in pool.map(lambda key: cache.build(self.compiler, *key), missing):
                    advance(1)
        for key, path in paths.items():
            self._functions[key] = self._load(path, wanted[key].name)

    def record(self, launches: Sequence[Launch]) -> Program:
        """Compile what the launches need, and record them for replay."""
        kernels = [launch.kernel for launch in launches]
        self.compile(kernels)
        program = self._record(launches, [self._functions.get((k.source, k.text)) for k in kernels])
        return program if self.trace is None else _TracedProgram(program, self.trace)

    def run(self, *launches: Launch) -> None:
        """Record launches and replay them once."""
        self.record(launches).replay()
        self.synchronize()

    def section(self, name: str) -> AbstractContextManager[None]:
        """Name some of the host's work, so that a profile gives it a row."""
        return self.trace.host("work", name) if self.trace and self.trace.on else nullcontext()

    def timestamp(self) -> Callable[[], float]:
        """The function waits for the work asked so far, and returns the `perf_counter` then."""
        self.synchronize()
        now = time.perf_counter()
        return lambda: now

    def _copying(self, name: str, buffer: Buffer) -> AbstractContextManager[None]:
        on = self.trace and self.trace.on
        return self._traced_copy(name, buffer.nbytes) if on else nullcontext()

    @contextmanager
    def _traced_copy(self, name: str, nbytes: int) -> Iterator[None]:
        assert self.trace
        with self.trace.host("call", name):
            start = self.timestamp()
            yield
            end = self.timestamp()
        self.trace.add_copy(name, nbytes, lambda: [(start(), end())])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def map_file(self, path: Path) -> Buffer:
        """Return a file's bytes, for reading: mapped where the device can, else copied."""
        piece = np.empty(_FILE_PIECE_BYTES, np.uint8)
        try:
            with path.open("rb") as file:
                buffer = self.allocate((os.fstat(file.fileno()).st_size,), np.uint8)
                for start in range(0, buffer.nbytes, len(piece)):
                    part = buffer[start : start + len(piece)]
                    if file.readinto(piece[: part.nbytes].data) != part.nbytes:
                        raise StorageError(f"{path} was cut short while it was being read.")
                    self.write(part, piece[: part.nbytes])
        except OSError as error:
            raise StorageError(f"Could not read {path}: {error.strerror}.") from error
        return buffer

    @abstractmethod
    def free_bytes(self) -> int:
        """Return how much memory new buffers can have."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work asked so far."""

    @abstractmethod
    def close(self) -> None:
        """Stop the device's threads or streams. Buffers are freed as their last views go."""

    @abstractmethod
    def _allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def _write(self, buffer: Buffer, array: Array) -> None: ...

    @abstractmethod
    def _read(self, array: Array, buffer: Buffer) -> None: ...

    @abstractmethod
    def _copy(self, target: Buffer, source: Buffer) -> None: ...

    def _load(self, binary: Path, name: str) -> Any:
        """Return a handle on the function `name` in a binary, if the backend uses the cache."""
        raise NotImplementedError

    @abstractmethod
    def _record(self, launches: Sequence[Launch], functions: Sequence[Any]) -> Program: ...
