"""How the types of a contract look in WGSL, whose numbers have 16 or 32 bits."""

import re
from typing import Any

import numpy as np

from fucina.device.kernel import ContractError
from fucina.errors import DeviceError

_SCALARS = {"float32": "f32", "float16": "f16", "int32": "i32"}
_RESERVED = {"active", "common", "filter", "from", "layout", "set", "shared", "target", "type"}
_VECTOR = re.compile(r"vec([24])(?:([fiuh])|<(\w+)>)")
_ARRAY = re.compile(r"array<(.+),\s*(\d+)>")


def member_name(name: str) -> str:
    """A name that WGSL reserves gets an underscore after it."""
    return name + "_" * (name in _RESERVED)


class Types:
    """Names types, and gathers the declarations of the structs among them."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self._sizes = {"f16": 2, "h": 2} | dict.fromkeys(("f32", "i32", "u32", "f", "i", "u"), 4)

    def of(self, dtype: np.dtype[Any]) -> str:
        """Narrow integers are seen as words, and 64 bits as two words."""
        if not dtype.names:
            return "vec2u" if dtype.itemsize == 8 else _SCALARS.get(dtype.name, "u32")
        if not dtype.metadata:
            raise ContractError(f"{dtype} is no `record_type`")
        name = str(dtype.metadata["c_name"])
        if name not in self._sizes:
            self._sizes[name] = dtype.itemsize
            self.declarations.append(f"struct {name} {{ {', '.join(self._members(dtype))} }}")
        return name

    def size(self, name: str) -> int:
        """Return the bytes from one element of an array to the next."""
        if vector := _VECTOR.fullmatch(name):
            return int(vector[1]) * self.size(vector[2] or vector[3])
        if array := _ARRAY.fullmatch(name):
            return int(array[2]) * self.size(array[1])
        if (scalar := name.removeprefix("atomic<").removesuffix(">")) in self._sizes:
            return self._sizes[scalar]
        raise DeviceError(f"A #view is of numbers, vec2, vec4, atomics or arrays; not of {name}.")

    def _members(self, record: np.dtype[Any]) -> list[str]:
        fields = [(name, *field[:2]) for name, field in dict(record.fields or ()).items()]
        ends = [offset for _, _, offset in fields[1:]] + [record.itemsize]
        members = []
        for (name, dtype, offset), end in zip(fields, ends, strict=True):
            wide = dtype.base.itemsize == 8 and not dtype.base.names
            element = "array<u32, 2>" if wide else self.of(dtype.base)
            if self.size(element) != dtype.base.itemsize:
                raise ContractError(f"WGSL has no {dtype.base} for the field {name}")
            for length in reversed(dtype.shape):
                element = f"array<{element}, {length}>"
            members.append(f"@size({end - offset}) {member_name(name)}: {element}")
        return members
