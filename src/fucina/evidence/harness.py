"""Runs kernels between guard bands, and compares their results element by element."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import astuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fucina.device import Buffer, Device, Launch, Tolerance
from fucina.device.buffer import ALIGNMENT, Array, Shape
from fucina.device.contract import Access, Operand
from fucina.errors import DeviceError
from fucina.evidence.variants import Choices

GUARD_BYTES = 16 * ALIGNMENT
POISON = 0xFF
"""Bytes that are NaN in every float type, and -1 or the maximum in every integer type."""


class CheckError(AssertionError):
    """A kernel broke its contract."""


class Harness:
    """Hands out guarded buffers, runs launches on them, and checks what the contracts promise."""

    def __init__(self, device: Device, choices: Choices | None = None) -> None:
        self.device = device
        self.choices = choices or Choices(())
        self.launched: set[str] = set()
        """The names of the kernels that have run."""
        self._blocks: list[Buffer] = []
        self._launches: Sequence[Launch] = ()

    def allocate(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        """Return a poisoned buffer, for an output or a workspace."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        block = self.device.upload(np.full(nbytes + 2 * GUARD_BYTES, POISON, np.uint8))
        self._blocks.append(block)
        return block.view(shape, dtype, GUARD_BYTES)

    def upload(self, array: Array) -> Buffer:
        buffer = self.allocate(array.shape, array.dtype)
        self.device.write(buffer, array)
        return buffer

    def run(self, *launches: Launch) -> None:
        """Run launches. Every byte outside the buffers that they may change must stay as it was."""
        self._launches = launches
        before = [self.device.read(block) for block in self._blocks]
        self.launched |= {launch.kernel.name for launch in launches}
        program = self.choices.record(self.device, launches)
        try:
            program.replay()
            self.device.synchronize()
        except DeviceError as error:
            raise CheckError(f"{launches[-1].kernel.name}, or one before it: {error}") from error
        for block, old in zip(self._blocks, before, strict=True):
            changed = self.device.read(block) != old
            names = set()
            for launch in launches:
                for name, buffer in launch.buffers.items():
                    if buffer.memory is block.memory:
                        names.add(f"{launch.kernel.name}.{name}")
                        if launch.kernel.contract[name].access is not Access.READ:
                            changed[buffer.offset : buffer.offset + buffer.nbytes] = False
            if changed.any():
                offset, size = int(changed.argmax()) - GUARD_BYTES, block.nbytes - 2 * GUARD_BYTES
                raise CheckError(
                    f"stray write at byte {offset} of the {size} bytes of "
                    f"{', '.join(sorted(names)) or 'a buffer that no launch has'}"
                )

    def part(self) -> AbstractContextManager[None]:
        """Mark one of a case's runs. Where kernels are only compiled, the next still follows."""
        return nullcontext() if self.device.runs_kernels else suppress(CheckError)

    def expect(self, buffer: Buffer, reference: ArrayLike) -> None:
        """Compare a buffer, or a part of one, at the tolerance of the kernel that wrote it."""
        label, operand = self._writer(buffer)
        compare(label, self.device.read(buffer), reference, operand.tolerance)

    def tolerance(self, buffer: Buffer) -> Tolerance:
        return self._writer(buffer)[1].tolerance

    def widest_tolerance(self) -> Tolerance:
        """Return the most that any output of the last launches may be off."""
        operands = [op for launch in self._launches for op in launch.kernel.contract.operands]
        return Tolerance(*map(max, zip(*(astuple(op.tolerance) for op in operands), strict=True)))

    def expect_unwritten(self, buffer: Buffer) -> None:
        if (self.device.read(buffer.view((buffer.nbytes,), np.uint8)) != POISON).any():
            raise CheckError("a kernel wrote past the count of its rows")

    def _writer(self, buffer: Buffer) -> tuple[str, Operand]:
        for launch in reversed(self._launches):
            for name, bound in launch.buffers.items():
                operand = launch.kernel.contract[name]
                if (
                    operand.access in (Access.WRITE, Access.UPDATE)
                    and bound.memory is buffer.memory
                ):
                    return f"{launch.kernel.name}.{name}", operand
        raise CheckError("no launch has that buffer as an output")


def compare(label: str, actual: Array, reference: ArrayLike, tolerance: Tolerance) -> None:
    """Require every element to be within tolerance. NaN, on either side, never is."""
    expected = np.asarray(reference)
    if actual.shape != expected.shape:
        raise CheckError(f"{label} has shape {actual.shape}, its reference {expected.shape}")
    if actual.dtype.kind == "f":
        magnitude = np.abs(expected.astype(np.float64))
        allowed = tolerance.absolute + tolerance.relative * magnitude
        allowed += tolerance.of_peak * magnitude.max(initial=0)
        wrong = ~(np.abs(actual.astype(np.float64) - expected) <= allowed) | np.isinf(magnitude)
    else:
        wrong = actual != expected
    if wrong.any():
        first = tuple(int(index) for index in np.argwhere(wrong)[0])
        raise CheckError(
            f"{label}: {wrong.sum()} of {wrong.size} elements are outside {tolerance}; "
            f"the first, at {first}, is {actual[first]} and should be {expected[first]}"
        )
