"""The plan: a format for each tensor, and the reason for it. It reads no weights."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fucina.llm.artifact.mixes import MIXES, ONE_BIT_LESS, SHORT_BLOCKS
from fucina.llm.artifact.rules import Rule
from fucina.llm.compiler.graph import Attention, Embed, Experts, Graph, Linear
from fucina.llm.formats import F16, F32, Q8_0, Format
from fucina.llm.gguf.layout import stored_bytes

_LAYER = re.compile(r"blk\.([0-9]+)\.")
_FEW_ROWS = 64
_SHORTEST_BLOCK = 32


@dataclass(frozen=True)
class Choice:
    """A `fixed` format is not for measurements to change."""

    format: Format
    reason: str
    fixed: bool = False


def choose_formats(graph: Graph, preset: str, excess: int = 0) -> dict[str, Choice]:
    """Return the choice for each tensor of a graph, in order of use.

    If it can, a preset saves `excess` bytes on the matrices that it would give more bits.
    """
    mix, exact = MIXES[preset], _exact(graph)
    head = next(node for node in reversed(graph.nodes) if isinstance(node, Linear)).matrix.tensor
    layers = 1 + max(map(_layer, graph.weights))
    heads = [node.heads for node in graph.nodes if isinstance(node, Attention)]
    sharing = heads[0].query // heads[0].kv if heads else 1
    choices, promoted = {}, {}
    for name, shape in graph.weights.items():
        wanted = mix.format_of(name, layers, sharing)
        if name in exact:
            choices[name] = Choice(F32, exact[name], fixed=True)
        elif name == head and mix.head != mix.bulk:
            choices[name] = _fitted(shape, mix.head, "head: its errors go straight into the logits")
        elif _has_few_rows(shape) and wanted.bits < Q8_0.bits:
            choices[name] = _fitted(shape, Q8_0, "a few rows: each steers a whole head")
            usual = _fitted(shape, wanted, "").format
            excess += stored_bytes(shape, choices[name].format) - stored_bytes(shape, usual)
        elif wanted == mix.bulk:
            choices[name] = _fitted(shape, wanted, "the preset")
        else:
            choices[name] = _fitted(shape, wanted, "the preset gives it more bits")
            promoted[name] = wanted
    middle_first = sorted(promoted, key=lambda name: abs(2 * _layer(name) - layers))
    lowered = {name: ONE_BIT_LESS[promoted[name]] for name in middle_first}
    return choices | _savings(graph, choices, lowered, excess)


def apply_rules(
    graph: Graph, choices: Mapping[str, Choice], rules: Sequence[Rule]
) -> dict[str, Choice]:
    """The first rule that fits a matrix decides. Vectors and routers stay as they are."""
    exact, ruled = _exact(graph), dict(choices)
    matrices = [name for name in choices if name not in exact]
    for rule in reversed(rules):
        for name in rule.matches(matrices):
            ruled[name] = replace(_fitted(graph.weights[name], rule.format, "a rule"), fixed=True)
    return ruled


def _exact(graph: Graph) -> dict[str, str]:
    """Return the tensors that stay in float32, each with the reason."""
    exact = {
        name: "vector: small, and felt everywhere"
        for name, shape in graph.weights.items()
        if len(shape) == 1 or name in graph.vectors
    }
    for node in graph.nodes:
        if isinstance(node, Experts):
            exact[node.router.tensor] = "router: a small error picks other experts"
        elif isinstance(node, Embed) and node.index == "position":
            exact[node.table.tensor] = "position embeddings: one row is read for each token"
    return exact


def _has_few_rows(shape: tuple[int, ...]) -> bool:
    rows, columns = shape[-2:]
    return rows <= _FEW_ROWS and columns // 8 > _FEW_ROWS


def _fitted(shape: tuple[int, ...], format: Format, reason: str) -> Choice:
    """Choose `format`, or what stands in for it where the rows do not fill its blocks."""
    columns = shape[-1]
    if columns % format.block_size == 0:
        return Choice(format, reason, fixed=columns % _SHORTEST_BLOCK != 0)
    if columns % _SHORTEST_BLOCK:
        return Choice(F16, f"rows of {columns} do not divide by {_SHORTEST_BLOCK}", fixed=True)
    return Choice(SHORT_BLOCKS[format], f"for {format}: rows of {columns} do not divide by 256")


def _savings(
    graph: Graph, choices: Mapping[str, Choice], lowered: Mapping[str, Format], excess: int
) -> dict[str, Choice]:
    """Return as many of the lowered formats as save `excess` bytes, or none if all do not."""
    savings = {}
    for name, format in lowered.items():
        shape = graph.weights[name]
        cheaper = _fitted(shape, format, "").format
        saved = stored_bytes(shape, choices[name].format) - stored_bytes(shape, cheaper)
        if excess > 0 and saved > 0:
            savings[name] = Choice(cheaper, "the preset, less a bit that pays for our own keys")
            excess -= saved
    return savings if excess <= 0 else {}


def _layer(name: str) -> int:
    match = _LAYER.match(name)
    return int(match[1]) if match else 0
