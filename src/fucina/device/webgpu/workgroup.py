"""Counts a kernel's workgroup memory. `wgpu` leaves that to the driver, which may not say."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fucina.device.buffer import round_up

_VARIABLE = re.compile(r"var<workgroup>\s*\w+\s*:([^;]+);")
_ALIAS = re.compile(r"\balias\s+(\w+)\s*=([^;]+);")
_STRUCT = re.compile(r"\bstruct\s+(\w+)\s*\{([^}]*)\}")
_NUMBERS = re.compile(r"(?:vec(\d)|mat(\d)x(\d))(?:([fiuh])|<(.+)>)")
_SCALARS = {"f16": 2, "h": 2} | dict.fromkeys(("f32", "i32", "u32", "bool", "f", "i", "u"), 4)


class _Layout(NamedTuple):
    size: int
    alignment: int


def workgroup_bytes(code: str, value: Callable[[str], float]) -> int:
    """Add up a module's variables as WebGPU does. `value` evaluates an array's length."""
    aliases, structs = dict(_ALIAS.findall(code)), dict(_STRUCT.findall(code))

    def layout(name: str) -> _Layout:
        name = name.strip()
        if name in aliases:
            return layout(aliases[name])
        if name in _SCALARS:
            return _Layout(_SCALARS[name], _SCALARS[name])
        if name in structs:
            return _in_turn([layout(part.partition(":")[2]) for part in _parts(structs[name])])
        if numbers := _NUMBERS.fullmatch(name):
            length, columns, rows, letter, scalar = numbers.groups()
            unit, count = layout(letter or scalar).size, int(length or rows)
            alignment = unit * round_up(count, 2)
            return _Layout(int(columns) * alignment if columns else count * unit, alignment)
        kind, _, inner = name.removesuffix(">").partition("<")
        if kind not in ("array", "atomic"):
            raise ValueError(f"there is no type {name}")
        element, *lengths = _parts(inner)
        size, alignment = layout(element)
        return _Layout(round_up(size, alignment) * int(value(*lengths or ["1"])), alignment)

    return sum(round_up(layout(name).size, 16) for name in _VARIABLE.findall(code))


def _in_turn(members: list[_Layout]) -> _Layout:
    end, widest = 0, max((member.alignment for member in members), default=1)
    for size, alignment in members:
        end = round_up(end, alignment) + size
    return _Layout(round_up(end, widest), widest)


def _parts(text: str) -> list[str]:
    """Split at the commas that no bracket encloses."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "<(") - (character in ">)")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part for part in parts if part.strip()]
