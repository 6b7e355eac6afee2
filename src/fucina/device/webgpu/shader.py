"""Makes a whole WGSL module of a kernel: its constants, bindings and entry point."""

import re
import struct
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fucina.device.buffer import round_up
from fucina.device.contract import Access
from fucina.device.kernel import Constant, Kernel, Launch
from fucina.device.webgpu.gpu import FEATURES, MOST_BUFFERS, WORKGROUP_BYTES, WebGpu
from fucina.device.webgpu.layouts import Types, member_name
from fucina.device.webgpu.preprocessor import Line, Preprocessor, View
from fucina.device.webgpu.workgroup import workgroup_bytes
from fucina.errors import CapacityError, DeviceError, UnsupportedError

ENTRY_POINT = "run_kernel"

_ACCESS = re.compile(r"\bop\.(\w+)\[|[\[\]]")
_USES = {
    "subgroups": re.compile(r"\bsubgroup[A-Z]\w*\(|\b(?:lanes|subgroups?)\b"),
    "f16": re.compile(r"\b(?:f16|vec[234]h)\b"),
    "float-atomics": re.compile(r"atomic<f32>"),
}
_PLACE = re.compile(r"wgsl:(\d+):\d+")

_THREADS = """\
var<private> thread: u32;
var<private> block: vec3u;
var<private> blocks: vec3u;
@compute @workgroup_size(THREADS)
fn {entry}(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) b: vec3u, {more}) {{
    thread = t;
    block = vec3u(op.first_block + b.x, b.yz);
    blocks = vec3u(op.blocks_x, op.blocks_y, op.blocks_z);
    {setup}
    {name}();
}}"""
_SUBGROUPS = "".join(f"var<private> {n}: u32; " for n in ("lane", "lanes", "subgroup", "subgroups"))
_SUBGROUP_INPUTS = "@builtin(subgroup_invocation_id) l: u32, @builtin(subgroup_size) size: u32"
_SUBGROUP_SETUP = (
    "lane = l; lanes = min(size, THREADS); subgroup = t / size; "
    "subgroups = (THREADS + size - 1) / size;"
)


class Binding(NamedTuple):
    name: str
    operand: str
    element: str
    stride: int
    written: bool


class Shader:
    """A kernel for workgroups of `threads`. Its `op.x[i]` becomes `op_x[op.x_start + i]`.

    So a view may start anywhere in what is bound, whatever alignment the adapter asks for.
    """

    def __init__(self, kernel: Kernel, threads: int, device: WebGpu) -> None:
        self.kernel, self.threads = kernel, threads
        constants = _constants(kernel, threads, device)
        words = {k: v for k, v in constants.items() if isinstance(v, str)}
        numbers = {k: v for k, v in constants.items() if not isinstance(v, str | np.dtype)}
        source, types = Preprocessor(numbers, words), Types()
        source.add(kernel.source, kernel.edited)
        body, used = _with_starts("\n".join(line.text for line in source.lines))
        self.bindings = [self._binding(name, source.views, types) for name in used]
        elements = [binding.element for binding in self.bindings]
        named = {"THREADS", *re.findall(r"\w+", " ".join([body, *elements]))}
        declared = [_declaration(k, v, types) for k, v in constants.items() if k in named]
        head = [*types.declarations, *filter(None, declared), self._operands()]
        code = "\n".join([*head, body, *elements])
        uses = {feature for feature, pattern in _USES.items() if pattern.search(code)}
        if lacking := sorted(uses - device.features):
            raise UnsupportedError(
                f"The kernel {kernel.name} needs {' and '.join(lacking)}, "
                f"which {device.name} lacks."
            )
        self._require_apples_limits(code, source)
        self._lines = [
            *map(Line, ["enable f16;"] * ("f16" in uses) + head),
            *map(Line, body.split("\n"), (line.origin for line in source.lines)),
            *map(Line, _entry_point(kernel.name, "subgroups" in device.features).split("\n")),
        ]

    def text(self, writable: Collection[str]) -> str:
        """Return the module, with the bindings named in `writable` declared so."""
        bindings = [
            f"@group(0) @binding({index}) "
            f"var<storage, {'read_write' if b.name in writable else 'read'}> "
            f"op_{b.name}: array<{b.element}>;"
            for index, b in enumerate(self.bindings, 1)
        ]
        return "\n".join([*(line.text for line in self._lines), *bindings])

    def pack(self, launch: Launch, first_block: int, starts: list[int]) -> bytes:
        """Return the uniform `op`. `starts` count the elements before each view in its binding."""
        fields = self.kernel.contract.fields
        numbers = [launch.numbers.get(name, 0) for name in fields]
        for name, number in zip(fields, numbers, strict=True):
            if fields[name] is int and not -(2**31) <= number < 2**32:
                raise CapacityError(f"{self.kernel.name}: {name} is {number:,}, past 32 bits.")
        codes = "".join(
            "f" if kind is float else "i" if number < 0 else "I"
            for kind, number in zip(fields.values(), numbers, strict=True)
        )
        blocks = (*launch.grid.blocks, 1, 1)[:3]
        packed = struct.pack(f"<4I{len(starts)}I{codes}", first_block, *blocks, *starts, *numbers)
        return packed.ljust(round_up(len(packed), 16), b"\0")

    def explained(self, message: str) -> DeviceError:
        """Turn the compiler's message into one that names the source's files and lines."""

        def origin(place: re.Match[str]) -> str:
            index = int(place[1]) - 1
            return self._lines[index].origin if index < len(self._lines) else "generated"

        text = _PLACE.sub(origin, message).strip()[:4000]
        return DeviceError(f"wgpu could not compile {self.kernel.name}:\n{text}")

    def _require_apples_limits(self, code: str, source: Preprocessor) -> None:
        try:
            nbytes = workgroup_bytes(code, source.value)
        except (ValueError, TypeError, RecursionError) as error:
            raise DeviceError(f"{self.kernel.name}: in its workgroup memory, {error}") from None
        if nbytes > WORKGROUP_BYTES or len(self.bindings) > MOST_BUFFERS:
            raise DeviceError(
                f"{self.kernel.name} has {nbytes:,} bytes of workgroup memory and "
                f"{len(self.bindings)} buffers; the most is {WORKGROUP_BYTES:,} and {MOST_BUFFERS}."
            )

    def _binding(self, name: str, views: Mapping[str, View], types: Types) -> Binding:
        kernel = self.kernel
        view = views.get(name, View(name, ""))
        try:
            operand = kernel.contract[view.operand]
        except KeyError:
            raise DeviceError(f"{kernel.name} has no buffer named {view.operand}.") from None
        element = view.element or types.of(operand.element_type(kernel.constants))
        written = operand.access is not Access.READ
        return Binding(name, operand.name, element, types.size(element), written)

    def _operands(self) -> str:
        members = [
            *(f"{name}: u32" for name in ("first_block", "blocks_x", "blocks_y", "blocks_z")),
            *(f"{binding.name}_start: u32" for binding in self.bindings),
            *(
                f"{member_name(name)}: {'u32' if kind is int else 'f32'}"
                for name, kind in self.kernel.contract.fields.items()
            ),
        ]
        uniform = "@group(0) @binding(0) var<uniform> op: Operands;"
        return f"struct Operands {{ {', '.join(members)} }} {uniform}"


def _constants(kernel: Kernel, threads: int, device: WebGpu) -> dict[str, Constant]:
    return {
        **{f"HAS_{name.upper().replace('-', '_')}": name in device.features for name in FEATURES},
        "MIN_LANES": min(device.lanes[0], threads),
        "MAX_LANES": min(device.lanes[-1], threads),
        **kernel.constants,
        "THREADS": threads,
    }


def _with_starts(body: str) -> tuple[str, list[str]]:
    """Rewrite each `op.x[i]`, and list the buffers that are used."""
    used: dict[str, None] = {}
    closings: list[str] = []

    def rewritten(match: re.Match[str]) -> str:
        if match[0] == "]":
            return closings.pop() if closings else "]"
        closings.append(")]" if match[1] else "]")
        if not match[1]:
            return "["
        used[match[1]] = None
        return f"op_{match[1]}[op.{match[1]}_start + u32("

    return _ACCESS.sub(rewritten, body), list(used)


def _declaration(name: str, value: Constant, types: Types) -> str:
    if isinstance(value, str):
        return ""
    if isinstance(value, np.dtype):
        return f"alias {name} = {types.of(value)};"
    if isinstance(value, bool | np.bool_):
        return f"const {name} = {str(value).lower()};"
    return f"const {name} = {float(value) if isinstance(value, float) else int(value)!r};"


def _entry_point(name: str, subgroups: bool) -> str:
    more, setup = (_SUBGROUP_INPUTS, _SUBGROUP_SETUP) if subgroups else ("", "")
    entry = _THREADS.format(entry=ENTRY_POINT, name=name, more=more, setup=setup)
    return _SUBGROUPS * subgroups + entry
