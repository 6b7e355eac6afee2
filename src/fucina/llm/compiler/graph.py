"""The typed graph of a model.

A node is also its own result: one float32 vector of `width` elements for each token. Weights
carry their GGUF names. Shapes are NumPy's, outermost first, so the reverse of GGUF's order.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fucina.device.buffer import Array

ActivationName = Literal["silu", "gelu_tanh", "sigmoid", "clamped_swiglu"]
"""The last is for gated products alone, since it also changes what the gate multiplies."""


@dataclass(frozen=True)
class Matrix:
    """`rows` rows of a weight tensor from `first_row` on; the same of each expert, if any.

    With a `run`, it takes that many rows of every `stride`. With `paired`, the first `turned` rows
    of each head of that many have their two halves interleaved.
    """

    tensor: str
    rows: int
    columns: int
    first_row: int = 0
    experts: int = 0
    paired: int = 0
    turned: int = 0
    run: int = 0
    stride: int = 0

    def sources(self, first: int, count: int) -> Array:
        """Return the tensor's row for each of some rows, counted through all experts."""
        rows = unpaired(np.arange(first, first + count), self.paired, self.turned)
        if self.run:
            rows = rows // self.run * self.stride + rows % self.run
        return rows + self.first_row


@dataclass(frozen=True)
class Vector:
    """`size` elements of a weight tensor from `first` on, kept as floats; `paired` as above.

    A tensor of several rows is read row by row, or column by column if it is given its `columns`.
    """

    tensor: str
    size: int
    first: int = 0
    paired: int = 0
    turned: int = 0
    columns: int = 0

    def sources(self) -> Array:
        """Return the place of each element in the flat tensor."""
        order = np.arange(self.size).reshape(-1, self.columns or 1).T.ravel()
        return unpaired(order, self.paired, self.turned) + self.first


def unpaired(places: Array, head: int, turned: int) -> Array:
    """Return where each place's element lay before the halves of each head were interleaved."""
    if not head:
        return places
    within = places % head
    pair, half = np.divmod(within, 2)
    return np.where(within < turned, places - within + pair + half * (turned // 2), places)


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
class Yarn:
    """Spares from scaling the pairs that made `fast` turns or more in the original context.

    Those of `slow` turns or fewer are scaled in full. `truncate` widens the ramp between the two
    to whole pairs.
    """

    fast: float
    slow: float
    truncate: bool


@dataclass(frozen=True)
class Rope:
    """Rotary positions over the first `size` elements of each head, which has `head_size`.

    Pair i turns by `position * base ** (-2 i / size) / (scale * divisors[i])`. A pair is two
    neighbouring elements, or with `halves`, element i of each half of those that turn. Turned
    pairs grow by `magnitude`. In a context past `original_context`, `long_divisors` take over.
    """

    base: float
    size: int
    head_size: int
    scale: float = 1.0
    divisors: Vector | None = None
    halves: bool = False
    magnitude: float = 1.0
    original_context: int = 0
    long_divisors: Vector | None = None
    yarn: Yarn | None = None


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
    """An RMS norm of each head alone. All heads share the weight, if there is one."""

    size: int
    epsilon: float
    weight: Vector | None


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
    """The second input is as wide as the first, or is a single factor."""


@dataclass(frozen=True, eq=False)
class Slice(Node):
    first: int


@dataclass(frozen=True, eq=False)
class Scale(Node):
    factor: float


@dataclass(frozen=True, eq=False)
class ScaleByWeight(Node):
    factor: Vector


@dataclass(frozen=True, eq=False)
class SoftCap(Node):
    """`cap * tanh(x / cap)`."""

    cap: float


@dataclass(frozen=True, eq=False)
class Rotary(Node):
    rope: Rope


@dataclass(frozen=True, eq=False)
class Attention(Node):
    """Causal attention over the last `window` positions, or over all where that is 0.

    Layers that are given the same keys and values keep them once.
    """

    heads: Heads
    scale: float
    window: int
    sinks: Vector | None = None


@dataclass(frozen=True, eq=False)
class DeltaRule(Node):
    """Inputs: queries, keys and values in one; steps; strengths. `operations.py` says the rest."""

    heads: DeltaHeads
    filters: Vector
    step_biases: Vector
    rates: Vector


@dataclass(frozen=True)
class ExpertBiases:
    router: Vector
    gate: Vector
    up: Vector
    down: Vector


@dataclass(frozen=True, eq=False)
class Experts(Node):
    """The `used` best gated networks by the router's scores, mixed by the softmax of those.

    The router reads the last input, and the networks the first. `scales` weigh each one's output.
    """

    router: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    used: int
    function: ActivationName
    biases: ExpertBiases | None = None
    scales: Vector | None = None


@dataclass(frozen=True)
class Graph:
    """A whole model. `weights` has the shape of every tensor that it reads, in order of use.

    `vectors` names those that it keeps as floats, and `idle` those that a model may have in vain.
    """

    nodes: tuple[Node, ...]
    weights: dict[str, tuple[int, ...]]
    context: int
    vectors: frozenset[str] = frozenset()
    idle: frozenset[str] = frozenset()

    @property
    def vocabulary(self) -> int:
        return self.nodes[-1].width
