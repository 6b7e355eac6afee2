"""A kernel is a source file specialised by constants; a launch is a kernel bound to buffers."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from fucina.device.buffer import Buffer
from fucina.device.contract import Access, Contract, Operand, evaluate

Constant = bool | int | float | str | np.dtype[Any]
"""Becomes a `#define`: a number, a string as a bare C name, or a NumPy type as its C type."""

_C_TYPES = {"float16": "half", "float32": "float", "float64": "double"}


class ContractError(AssertionError):
    """Buffers were bound against a kernel's contract: a fault of fucina's, never of a user's."""


@dataclass(frozen=True)
class Grid:
    """The shape of a GPU launch. On the CPU every thread of the pool enters each kernel."""

    blocks: tuple[int, ...] = (1,)
    threads: int = 1
    shared_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Kernel:
    """The function named after `contract` in `source`. It takes the struct `Operands`."""

    contract: Contract
    source: Path
    constants: Mapping[str, Constant] = field(default_factory=dict)
    edited: str | None = None
    """Text that stands in for the source file. It finds the same headers."""

    @property
    def name(self) -> str:
        return self.contract.name

    @cached_property
    def text(self) -> str:
        """The unit to compile: the backend's `kernel.h`, constants, `Operands`, and the source."""
        return "\n".join(
            [
                '#include "kernel.h"',
                *(f"#define {name} {_literal(value)}" for name, value in self.constants.items()),
                *self._declarations(),
                f'#include "{self.source.name}"\n' if self.edited is None else self.edited,
            ]
        )

    def bind(self, grid: Grid | None = None, /, **arguments: Buffer | float | None) -> "Launch":
        """Check the arguments against the contract. An absent operand is left out, or None."""
        given = {name: value for name, value in arguments.items() if value is not None}
        present = [op for op in self.contract.operands if evaluate(op.when, self.constants)]
        expected = {op.name for op in present} | set(self.contract.scalars)
        if set(given) != expected:
            raise ContractError(f"{self.name} takes {sorted(expected)}, not {sorted(given)}")

        buffers = {name: value for name, value in given.items() if isinstance(value, Buffer)}
        numbers = {name: value for name, value in given.items() if not isinstance(value, Buffer)}
        for operand in present:
            for dimension, size in zip(operand.shape, buffers[operand.name].shape, strict=False):
                if isinstance(dimension, str) and dimension in self.contract.fields:
                    numbers.setdefault(dimension, size)
        names = {**self.constants, **numbers}
        for operand in present:
            self._check(operand, buffers[operand.name], names)
        for a, b in combinations(present, 2):
            changes = a.access is not Access.READ or b.access is not Access.READ
            if changes and buffers[a.name].overlaps(buffers[b.name]):
                raise ContractError(f"{self.name}: {a.name} overlaps {b.name}")
        return Launch(self, buffers, numbers, grid or Grid())

    def _check(self, operand: Operand, buffer: Buffer, names: Mapping[str, Any]) -> None:
        dtype = operand.element_type(self.constants)
        shape = tuple(evaluate(dimension, names) for dimension in operand.shape)
        if (buffer.dtype, buffer.shape) != (dtype, shape):
            raise ContractError(
                f"{self.name}: {operand.name} must be {dtype}{list(shape)}, "
                f"not {buffer.dtype}{list(buffer.shape)}"
            )
        alignment = max(operand.alignment, dtype.alignment)
        if buffer.offset % alignment:
            raise ContractError(f"{self.name}: {operand.name} is not aligned to {alignment} bytes")

    def _declarations(self) -> Iterator[str]:
        operands = self.contract.operands
        types = [operand.element_type(self.constants) for operand in operands]
        for record in {_c_type(dtype): dtype for dtype in types if dtype.names}.values():
            yield _struct(record)
        yield "typedef struct {"
        for operand, dtype in zip(operands, types, strict=True):
            const = "const " if operand.access is Access.READ else ""
            yield f"    {const}{_c_type(dtype)} *{operand.name};"
        for name, kind in self.contract.fields.items():
            yield f"    {'int64_t' if kind is int else 'float'} {name};"
        yield "} Operands;"


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel with arguments that meet its contract."""

    kernel: Kernel
    buffers: Mapping[str, Buffer]
    numbers: Mapping[str, float]
    grid: Grid

    def pack(self) -> bytes:
        """Return the kernel's `Operands` struct. Absent buffers are null, their sizes zero."""
        contract = self.kernel.contract
        pointers = [
            self.buffers[operand.name].address if operand.name in self.buffers else 0
            for operand in contract.operands
        ]
        codes = "".join("q" if kind is int else "f" for kind in contract.fields.values())
        numbers = [self.numbers.get(name, 0) for name in contract.fields]
        return struct.pack(f"@{len(pointers)}Q{codes}0Q", *pointers, *numbers)


def _c_type(dtype: np.dtype[Any]) -> str:
    if dtype.metadata:
        return str(dtype.metadata["c_name"])
    return _C_TYPES.get(dtype.name, f"{dtype.name}_t")


def _struct(record: np.dtype[Any]) -> str:
    members = (
        f"{_c_type(record[name].base)} {name}{''.join(f'[{n}]' for n in record[name].shape)};"
        for name in record.names or ()
    )
    return f"typedef struct {{ {' '.join(members)} }} {_c_type(record)};"


def _literal(value: Constant) -> str:
    if isinstance(value, np.dtype):
        return _c_type(value)
    if isinstance(value, float):
        return f"({float(value)!r}f)"
    return value if isinstance(value, str) else str(int(value))
