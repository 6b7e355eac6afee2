"""What a kernel promises about its buffers. The host checks it, and the C signature follows it.

A dimension is an integer or a Python expression. Its upper-case names are the kernel's
compile-time constants. Its lower-case names are sizes: each takes its value from the buffers when
the kernel is bound, and reaches the kernel as a 64-bit field, so changing one compiles nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property, partial
from types import CodeType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fucina.device.buffer import ceil_div, round_up

_FUNCTIONS = {"__builtins__": {}, "ceil_div": ceil_div, "round_up": round_up, "max": max}


class Access(Enum):
    READ = "read"
    WRITE = "written"
    UPDATE = "accumulated, or written in part"
    SCRATCH = "workspace that holds anything before and after"


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `absolute + relative * |its reference| + of_peak * max |any|`."""

    absolute: float = 0.0
    relative: float = 0.0
    of_peak: float = 0.0


EXACT = Tolerance()


@dataclass(frozen=True)
class Operand:
    """One buffer. A string `dtype` names a constant; `when` is the condition for its presence."""

    access: Access
    name: str
    dtype: DTypeLike
    shape: tuple[int | str, ...]
    alignment: int = 1
    when: str = "True"
    tolerance: Tolerance = EXACT

    def element_type(self, constants: Mapping[str, Any]) -> np.dtype[Any]:
        name = self.dtype
        element: np.dtype[Any] = np.dtype(constants[name] if isinstance(name, str) else name)
        return element


reads = partial(Operand, Access.READ)
writes = partial(Operand, Access.WRITE)
updates = partial(Operand, Access.UPDATE)
scratch = partial(Operand, Access.SCRATCH)


@dataclass(frozen=True, eq=False)
class Contract:
    """A kernel's name, its buffers, and the `scalars` (int or float) fixed when it is bound."""

    name: str
    operands: tuple[Operand, ...]
    scalars: Mapping[str, type[int] | type[float]] = field(default_factory=dict)

    @cached_property
    def fields(self) -> dict[str, type[int] | type[float]]:
        """The sizes and scalars that follow the pointers in the kernel's `Operands` struct."""
        sizes = {
            dimension: int
            for operand in self.operands
            for dimension in operand.shape
            if isinstance(dimension, str) and dimension.isidentifier() and dimension.islower()
        }
        return {**sizes, **self.scalars}

    def __getitem__(self, name: str) -> Operand:
        return {operand.name: operand for operand in self.operands}[name]


def record_type(name: str, **fields: DTypeLike) -> np.dtype[Any]:
    """Return a structured type that kernels see as the C struct `name`."""
    return np.dtype(list(fields.items()), align=True, metadata={"c_name": name})


def evaluate(expression: int | str, names: Mapping[str, Any]) -> int:
    """Return the value of a dimension or condition. Expressions come from contracts alone."""
    if isinstance(expression, int):
        return expression
    return int(eval(_compiled(expression), _FUNCTIONS, names))


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<contract>", "eval")
