"""The shared operations that families build a graph from."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from fucina.errors import FormatError
from fucina.llm.compiler.graph import (
    Activation,
    ActivationName,
    Add,
    Attention,
    DeltaHeads,
    DeltaRule,
    Embed,
    ExpertBiases,
    Experts,
    Graph,
    HeadNorm,
    Heads,
    Linear,
    Matrix,
    Multiply,
    Node,
    Norm,
    Rope,
    Rotary,
    Scale,
    ScaleByWeight,
    Slice,
    SoftCap,
    Vector,
)

N = TypeVar("N", bound=Node)


@dataclass
class GraphBuilder:
    """Builds a graph over a model's `tensors`, whose names decide what is optional.

    A `name` below is a GGUF tensor name without `.weight` or `.bias`, or one that ends in `.scale`.
    """

    tensors: Collection[str]
    _nodes: list[Node] = field(default_factory=list)
    _weights: dict[str, tuple[int, ...]] = field(default_factory=dict)
    _vectors: set[str] = field(default_factory=set)
    _idle: set[str] = field(default_factory=set)

    def has(self, name: str) -> bool:
        return _whole(name) in self.tensors

    def pass_over(self, *names: str) -> None:
        """Declare that the tensors under these names, if any, have no effect on the logits."""
        prefixes = tuple(f"{name}." for name in names)
        self._idle.update(tensor for tensor in self.tensors if tensor.startswith(prefixes))

    def vector(self, name: str, size: int) -> Vector:
        return self._vector(_whole(name), size)

    def embed(self, name: str, vocabulary: int, width: int) -> Node:
        return self._add(Embed(width, (), self._matrix(name, vocabulary, width), "token"))

    def embed_positions(self, name: str, context: int, width: int) -> Node:
        return self._add(Embed(width, (), self._matrix(name, context, width), "position"))

    def rms_norm(self, x: Node, name: str, epsilon: float) -> Node:
        return self._add(Norm(x.width, (x,), "rms", epsilon, self.vector(name, x.width), None))

    def layer_norm(self, x: Node, name: str, epsilon: float) -> Node:
        weight = self._vector(f"{name}.weight", x.width)
        bias = self._vector(f"{name}.bias", x.width)
        return self._add(Norm(x.width, (x,), "layer", epsilon, weight, bias))

    def head_norm(self, x: Node, name: str | None, size: int, epsilon: float) -> Node:
        weight = self.vector(name, size) if name else None
        return self._add(HeadNorm(x.width, (x,), size, epsilon, weight))

    def linear(self, x: Node, name: str, width: int) -> Node:
        """Multiply by a matrix, and add its bias if the model has one."""
        return self.linear_parts(x, name, [width])[0]

    def linear_parts(self, x: Node, name: str, widths: Sequence[int]) -> list[Node]:
        """Apply several products whose matrices lie one below the other in a single tensor."""
        tensor = self._matrix(name, sum(widths), x.width).tensor
        biased = f"{name}.bias" in self.tensors
        if biased:
            self._vector(f"{name}.bias", sum(widths))
        parts: list[Node] = []
        for width in widths:
            first = sum(part.width for part in parts)
            bias = Vector(f"{name}.bias", width, first) if biased else None
            parts.append(
                self._add(Linear(width, (x,), Matrix(tensor, width, x.width, first), bias))
            )
        return parts

    def alternate(self, product: Node, run: int) -> list[Node]:
        """Replace a product by two, whose matrices take its rows in turn, `run` at a time."""
        assert isinstance(product, Linear)
        _require(product.bias is None, f"the gated {product.matrix.tensor!r} has a bias")
        self._nodes.remove(product)
        half = replace(product.matrix, rows=product.width // 2, run=run, stride=2 * run)
        halves = half, replace(half, first_row=half.first_row + run)
        return [self._add(Linear(half.rows, product.inputs, matrix, None)) for matrix in halves]

    def dot(self, x: Node, name: str) -> Node:
        """Multiply by a matrix of one row, which is stored as a vector."""
        self._weights[_whole(name)] = (x.width,)
        return self._add(Linear(1, (x,), Matrix(_whole(name), 1, x.width), None))

    def activation(self, x: Node, function: ActivationName) -> Node:
        return self._add(Activation(x.width, (x,), function))

    def add(self, a: Node, b: Node) -> Node:
        _require(a.width == b.width, f"it adds vectors of {a.width} and {b.width} elements")
        return self._add(Add(a.width, (a, b)))

    def multiply(self, a: Node, b: Node) -> Node:
        _require(
            b.width in (1, a.width), f"it multiplies vectors of {a.width} and {b.width} elements"
        )
        return self._add(Multiply(a.width, (a, b)))

    def scale(self, x: Node, factor: float) -> Node:
        return x if factor == 1 else self._add(Scale(x.width, (x,), factor))

    def scale_by(self, x: Node, name: str) -> Node:
        return self._add(ScaleByWeight(x.width, (x,), self.vector(name, 1)))

    def soft_cap(self, x: Node, cap: float) -> Node:
        return self._add(SoftCap(x.width, (x,), cap))

    def slice(self, x: Node, first: int, width: int) -> Node:
        return self._add(Slice(width, (x,), first))

    def rotary(self, x: Node, rope: Rope) -> Node:
        _require(
            rope.size % 2 == 0 and rope.size <= rope.head_size,
            f"{rope.size} elements of a head of {rope.head_size} cannot turn in pairs",
        )
        return self._add(Rotary(x.width, (x,), rope))

    def attention(
        self,
        q: Node,
        k: Node,
        v: Node,
        heads: Heads,
        scale: float,
        window: int = 0,
        sinks: str = "",
    ) -> Node:
        _require(
            heads.query % heads.kv == 0,
            f"{heads.query} query heads do not divide among {heads.kv} key and value heads",
        )
        _require(
            q.width == heads.query * heads.size and k.width == v.width == heads.kv * heads.size,
            f"attention inputs of {q.width}, {k.width} and {v.width} elements do not fit {heads}",
        )
        vector = self.vector(sinks, heads.query) if sinks else None
        return self._add(Attention(q.width, (q, k, v), heads, scale, window, vector))

    def delta_rule(
        self, x: Node, steps: Node, strengths: Node, block: str, heads: DeltaHeads
    ) -> Node:
        """Apply the gated delta rule whose tensors have GGUF's usual names under `block`."""
        _require(
            heads.values % heads.keys == 0,
            f"{heads.values} value heads do not divide among {heads.keys} key heads",
        )
        filters = self._vector(f"{block}.ssm_conv1d.weight", heads.channels, heads.taps)
        filters = replace(filters, columns=heads.taps)
        step_biases = self._vector(f"{block}.ssm_dt.bias", heads.values)
        rates = self._vector(f"{block}.ssm_a", heads.values)
        width, inputs = heads.values * heads.value_size, (x, steps, strengths)
        return self._add(DeltaRule(width, inputs, heads, filters, step_biases, rates))

    def experts(
        self,
        x: Node,
        block: str,
        count: int,
        used: int,
        hidden: int,
        function: ActivationName,
        routed_by: Node | None = None,
    ) -> Node:
        """Apply the mixture of experts whose tensors have GGUF's usual names under `block`."""
        _require(1 <= used <= count, f"it uses {used} of {count} experts")
        router = self._matrix(f"{block}.ffn_gate_inp", count, x.width)
        if self.has(f"{block}.ffn_gate_up_exps"):
            both = self._matrix(f"{block}.ffn_gate_up_exps", 2 * hidden, x.width, count)
            gate = replace(both, rows=hidden, run=hidden, stride=2 * hidden)
            up = replace(gate, first_row=hidden)
        else:
            gate = self._matrix(f"{block}.ffn_gate_exps", hidden, x.width, count)
            up = self._matrix(f"{block}.ffn_up_exps", hidden, x.width, count)
        down = self._matrix(f"{block}.ffn_down_exps", x.width, hidden, count)
        biases = None
        if f"{block}.ffn_gate_inp.bias" in self.tensors:
            biases = ExpertBiases(
                self._vector(f"{block}.ffn_gate_inp.bias", count),
                self._vector(f"{block}.ffn_gate_exps.bias", count, hidden),
                self._vector(f"{block}.ffn_up_exps.bias", count, hidden),
                self._vector(f"{block}.ffn_down_exps.bias", count, x.width),
            )
        scaled = f"{block}.ffn_down_exps.scale"
        scales = self.vector(scaled, count) if self.has(scaled) else None
        inputs = (x, routed_by) if routed_by else (x,)
        return self._add(
            Experts(x.width, inputs, router, gate, up, down, used, function, biases, scales)
        )

    def finish(self, logits: Node, context: int) -> Graph:
        """Return the graph that ends in `logits`, for at most `context` positions."""
        nodes = self._nodes[: self._nodes.index(logits) + 1]
        return Graph(
            tuple(nodes),
            dict(self._weights),
            context,
            frozenset(self._vectors),
            frozenset(self._idle),
        )

    def _add(self, node: N) -> N:
        self._nodes.append(node)
        return node

    def _matrix(self, name: str, rows: int, columns: int, experts: int = 0) -> Matrix:
        tensor = f"{name}.weight"
        self._weights[tensor] = (experts, rows, columns) if experts else (rows, columns)
        return Matrix(tensor, rows, columns, experts=experts)

    def _vector(self, tensor: str, *shape: int) -> Vector:
        self._weights[tensor] = shape
        self._vectors.add(tensor)
        return Vector(tensor, math.prod(shape))


def _whole(name: str) -> str:
    return name if name.endswith(".scale") else f"{name}.weight"


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise FormatError(f"The model's settings contradict each other: {otherwise}.")
