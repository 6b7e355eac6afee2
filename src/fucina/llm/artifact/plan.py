"""The plan: a format for each tensor, and the reason for it. It reads no weights."""

from dataclasses import dataclass

from fucina.llm.compiler.graph import Embed, Experts, Graph, Linear
from fucina.llm.formats import F16, F32, FORMATS, Q8_0, Format


@dataclass(frozen=True)
class Choice:
    format: Format
    reason: str


def choose_formats(graph: Graph, preset: str) -> dict[str, Choice]:
    """Return the choice for each tensor of a graph, in order of use."""
    bulk = FORMATS[preset]
    head = next(node for node in reversed(graph.nodes) if isinstance(node, Linear)).matrix.tensor
    exact = {}
    for node in graph.nodes:
        if isinstance(node, Experts):
            exact[node.router.tensor] = "router: a small error picks other experts"
        elif isinstance(node, Embed) and node.index == "position":
            exact[node.table.tensor] = "position embeddings: one row is read for each token"

    def choose(name: str, shape: tuple[int, ...]) -> Choice:
        if len(shape) == 1 or name in graph.vectors:
            return Choice(F32, "vector: small, and felt everywhere")
        if name in exact:
            return Choice(F32, exact[name])
        if shape[-1] % bulk.block_size:
            return Choice(F16, f"rows of {shape[-1]} do not divide by {bulk.block_size}")
        if name == head and _bits(bulk) < _bits(Q8_0):
            return Choice(Q8_0, "head: its errors go straight into the logits")
        return Choice(bulk, "the preset")

    return {name: choose(name, shape) for name, shape in graph.weights.items()}


def _bits(format: Format) -> float:
    return 8 * format.block_bytes / format.block_size
