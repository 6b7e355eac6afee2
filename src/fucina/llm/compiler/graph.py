"""The typed graph of a model, and the shared operations that families build it from.

A node is also its own result: one float32 vector of `width` elements for each token. Weights
carry their GGUF names. Shapes are NumPy's, outermost first, so the reverse of GGUF's order.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from fucina.errors import FormatError

ActivationName = Literal["silu", "gelu_tanh", "sigmoid", "clamped_swiglu"]
"""The last is for gated products alone, since it also changes what the gate multiplies."""


@dataclass(frozen=True)
class Matrix:
    """`rows` rows of a weight tensor from `first_row` on; the same of each expert, if any.

    With `paired`, the two halves of each run of that many rows are interleaved.
    """

    tensor: str
    rows: int
    columns: int
    first_row: int = 0
    experts: int = 0
    paired: int = 0


@dataclass(frozen=True)
class Vector:
    """`size` elements of a one-dimensional weight tensor from `first` on, `paired` as above."""

    tensor: str
    size: int
    first: int = 0
    paired: int = 0


@dataclass(frozen=True)
class Heads:
    """The shape of attention: `query` heads share `kv` heads, all of `size` elements."""

    query: int
    kv: int
    size: int


@dataclass(frozen=True)
class DeltaHeads:
    """The shape of a gated delta rule. Value head i reads query and key head `i % keys`."""

    keys: int
    values: int
    key_size: int
    value_size: int
    taps: int  # of the convolution before it

    @property
    def channels(self) -> int:
        """The width of its input: the queries, then the keys, then the values."""
        return 2 * self.keys * self.key_size + self.values * self.value_size

    @property
    def state_length(self) -> int:
        """The elements that a sequence keeps: its last inputs, and a matrix for each head."""
        return (self.taps - 1) * self.channels + self.values * self.key_size * self.value_size


@dataclass(frozen=True)
class Rope:
    """Rotary positions over whole heads.

    Pair i turns by `position * base ** (-2 i / size) / (scale * divisors[i])`. A pair is two
    neighbouring elements, or with `halves`, element i of each half of the head.
    """

    base: float
    size: int
    scale: float = 1.0
    divisors: Vector | None = None
    halves: bool = False


@dataclass(frozen=True, eq=False)
class Node:
    width: int
    inputs: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Embed(Node):
    table: Matrix
    index: Literal["token", "position"]


@dataclass(frozen=True, eq=False)
class Norm(Node):
    kind: Literal["rms", "layer"]
    epsilon: float
    weight: Vector
    bias: Vector | None


@dataclass(frozen=True, eq=False)
class HeadNorm(Node):
    """An RMS norm of each head alone. All heads share the weight."""

    epsilon: float
    weight: Vector


@dataclass(frozen=True, eq=False)
class Linear(Node):
    matrix: Matrix
    bias: Vector | None


@dataclass(frozen=True, eq=False)
class Activation(Node):
    function: ActivationName


@dataclass(frozen=True, eq=False)
class Add(Node):
    pass


@dataclass(frozen=True, eq=False)
class Multiply(Node):
    pass


@dataclass(frozen=True, eq=False)
class Scale(Node):
    factor: float


@dataclass(frozen=True, eq=False)
class Rotary(Node):
    rope: Rope


@dataclass(frozen=True, eq=False)
class Attention(Node):
    """Causal attention over the last `window` positions, or over all where that is 0."""

    heads: Heads
    scale: float
    window: int


@dataclass(frozen=True, eq=False)
class Experts(Node):
    """The `used` best gated networks by the router's scores, mixed by the softmax of those."""

    router: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    used: int
    function: ActivationName


@dataclass(frozen=True)
class Graph:
    """A whole model. `weights` has the shape of every tensor that it reads, in order of use."""

    nodes: tuple[Node, ...]
    weights: dict[str, tuple[int, ...]]
    context: int

    @property
    def vocabulary(self) -> int:
        return self.nodes[-1].width


N = TypeVar("N", bound=Node)


@dataclass
class GraphBuilder:
    """Builds a graph over a model's `tensors`, whose names decide what is optional.

    A `name` below is a GGUF tensor name without `.weight` or `.bias`.
    """

    tensors: Collection[str]
    _nodes: list[Node] = field(default_factory=list)
    _weights: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.tensors

    def embed(self, name: str, vocabulary: int, width: int) -> Node:
        return self._add(Embed(width, (), self._matrix(name, vocabulary, width), "token"))

    def embed_positions(self, name: str, context: int, width: int) -> Node:
        return self._add(Embed(width, (), self._matrix(name, context, width), "position"))

    def rms_norm(self, x: Node, name: str, epsilon: float) -> Node:
        weight = self._vector(f"{name}.weight", x.width)
        return self._add(Norm(x.width, (x,), "rms", epsilon, weight, None))

    def layer_norm(self, x: Node, name: str, epsilon: float) -> Node:
        weight = self._vector(f"{name}.weight", x.width)
        bias = self._vector(f"{name}.bias", x.width)
        return self._add(Norm(x.width, (x,), "layer", epsilon, weight, bias))

    def head_norm(self, x: Node, name: str, size: int, epsilon: float) -> Node:
        return self._add(HeadNorm(x.width, (x,), epsilon, self._vector(f"{name}.weight", size)))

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

    def activation(self, x: Node, function: ActivationName) -> Node:
        return self._add(Activation(x.width, (x,), function))

    def add(self, a: Node, b: Node) -> Node:
        _require(a.width == b.width, f"it adds vectors of {a.width} and {b.width} elements")
        return self._add(Add(a.width, (a, b)))

    def multiply(self, a: Node, b: Node) -> Node:
        _require(a.width == b.width, f"it multiplies vectors of {a.width} and {b.width} elements")
        return self._add(Multiply(a.width, (a, b)))

    def scale(self, x: Node, factor: float) -> Node:
        return x if factor == 1 else self._add(Scale(x.width, (x,), factor))

    def rope(
        self, base: float, size: int, scale: float = 1.0, divisors: str = "", halves: bool = False
    ) -> Rope:
        """Describe rotary positions; `divisors` names a tensor that the model may have."""
        _require(size % 2 == 0, f"rotary heads have an odd size, {size}")
        vector = self._vector(f"{divisors}.weight", size // 2) if self.has(divisors) else None
        return Rope(base, size, scale, vector, halves)

    def rotary(self, x: Node, rope: Rope) -> Node:
        return self._add(Rotary(x.width, (x,), rope))

    def attention(
        self, q: Node, k: Node, v: Node, heads: Heads, scale: float, window: int = 0
    ) -> Node:
        _require(
            heads.query % heads.kv == 0,
            f"{heads.query} query heads do not divide among {heads.kv} key and value heads",
        )
        _require(
            q.width == heads.query * heads.size and k.width == v.width == heads.kv * heads.size,
            f"attention inputs of {q.width}, {k.width} and {v.width} elements do not fit {heads}",
        )
        return self._add(Attention(q.width, (q, k, v), heads, scale, window))

    def experts(
        self, x: Node, block: str, count: int, used: int, hidden: int, function: ActivationName
    ) -> Node:
        """Apply the mixture of experts whose tensors have GGUF's usual names under `block`."""
        _require(1 <= used <= count, f"it uses {used} of {count} experts")
        router = self._matrix(f"{block}.ffn_gate_inp", count, x.width)
        gate = self._matrix(f"{block}.ffn_gate_exps", hidden, x.width, count)
        up = self._matrix(f"{block}.ffn_up_exps", hidden, x.width, count)
        down = self._matrix(f"{block}.ffn_down_exps", x.width, hidden, count)
        return self._add(Experts(x.width, (x,), router, gate, up, down, used, function))

    def finish(self, logits: Node, context: int) -> Graph:
        """Return the graph that ends in `logits`, for at most `context` positions."""
        nodes = self._nodes[: self._nodes.index(logits) + 1]
        return Graph(tuple(nodes), dict(self._weights), context)

    def _add(self, node: N) -> N:
        self._nodes.append(node)
        return node

    def _matrix(self, name: str, rows: int, columns: int, experts: int = 0) -> Matrix:
        tensor = f"{name}.weight"
        self._weights[tensor] = (experts, rows, columns) if experts else (rows, columns)
        return Matrix(tensor, rows, columns, experts=experts)

    def _vector(self, tensor: str, size: int) -> Vector:
        self._weights[tensor] = (size,)
        return Vector(tensor, size)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise FormatError(f"The model's settings contradict each other: {otherwise}.")
