"""The interface that every backend implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from fucina.device import cache
from fucina.device.buffer import Array, Buffer, Memory, Shape
from fucina.device.host import usable_cores
from fucina.device.kernel import Kernel, Launch
from fucina.progress import progress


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


class Device(ABC):
    """A processor with memory. Its copies and replays take effect in the order they are asked."""

    backend: str
    """`cpu` or `cuda`."""
    name: str
    """The hardware, as its maker names it."""
    compiler: cache.Compiler
    asynchronous = False
    """Whether a replay returns at once, and runs while the host goes on."""

    def __init__(self) -> None:
        self._functions: dict[tuple[Path, str], Any] = {}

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
            self._write(buffer, np.ascontiguousarray(array))

    def read(self, buffer: Buffer) -> Array:
        """Wait for the work asked so far, and return a copy of the buffer."""
        array = np.empty(buffer.shape, buffer.dtype)
        if buffer.nbytes:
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
        return self._record(launches, [self._functions[k.source, k.text] for k in kernels])

    def run(self, *launches: Launch) -> None:
        """Record launches and replay them once."""
        self.record(launches).replay()
        self.synchronize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @abstractmethod
    def map_file(self, path: Path) -> Buffer:
        """Return a file's bytes, for reading: mapped where the device can, else copied."""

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

    @abstractmethod
    def _load(self, binary: Path, name: str) -> Any:
        """Return the backend's handle on the function `name` in a compiled kernel."""

    @abstractmethod
    def _record(self, launches: Sequence[Launch], functions: Sequence[Any]) -> Program: ...
