"""The fused operations that a backend turns into launches. `reference.py` defines their values.

Activations are float32 `[capacity, width]`, where the capacity is that of the step's size bucket.
A `count` is an int32 `[1]` on the device: only that many rows, possibly none, are read or written.
The same goes for every per-token buffer, whose other rows may hold anything.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from fucina.device import Buffer, record_type
from fucina.llm.compiler.graph import ActivationName, DeltaHeads, Heads
from fucina.llm.formats import Q8_0, Format

PAGE = 32
"""Positions in one page of keys and values."""

SAMPLING = record_type(
    "Sampling",
    temperature=np.float32,  # 0 takes the first of the largest logits
    top_k=np.int32,  # 0 keeps all
    top_p=np.float32,
    min_p=np.float32,
    uniform=np.float32,  # the host's random draw, in [0, 1)
    masked=np.int32,  # whether this row's mask applies
    first_adjustment=np.int32,
    adjustment_count=np.int32,
)
ADJUSTMENT = record_type("Adjustment", token=np.int32, penalty=np.float32, bias=np.float32)
NOT_FINITE = -1
"""Sampled in place of a token where a logit is NaN or infinite, or where the mask allows none."""


@dataclass(frozen=True)
class Weights:
    """A `[rows, columns]` matrix in the backend's layout, or one for each of `experts`."""

    data: Buffer  # uint8 [max(experts, 1) * Backend.packed_bytes(format, rows, columns)]
    format: Format
    rows: int
    columns: int
    experts: int = 0


@dataclass(frozen=True)
class Affine:
    weights: Weights
    bias: Buffer | None = None  # float32 [max(experts, 1) * rows]


@dataclass(frozen=True)
class Normalisation:
    kind: Literal["rms", "layer"]
    epsilon: float
    weight: Buffer  # float32 [width]
    bias: Buffer | None = None  # float32 [width]; a layer norm has one, an RMS norm has none


@dataclass(frozen=True)
class Batch:
    """The tokens of a step. Those of one sequence are adjacent, at consecutive positions."""

    count: Buffer
    tokens: Buffer  # int32 [capacity]
    positions: Buffer  # int32 [capacity]
    sequences: Buffer  # int32 [capacity]: each token's row of the page table
    page_table: Buffer  # int32 [sequences, pages]: the pool's page for each PAGE positions


@dataclass(frozen=True)
class KvLayer:
    """One layer's part of the pool. Slots that no token has written may hold anything, NaN too.

    A head's page is `[PAGE, size]`, of float16 or float32. In a pool of uint8 it is Q8_0: int8
    codes `[PAGE, size]`, then float16 scales `[PAGE, size / 32]`, each its block's peak over 127.
    If `Backend.transposed_keys`, each of these arrays is transposed for keys.

    Where layers differ in their heads, each sees the pool as if all were like itself.
    """

    pool: Buffer  # [pages, layers, 2 (keys, values), kv heads, head_page_length(size, dtype)]
    layer: int
    heads: Heads

    @property
    def quantised(self) -> bool:
        return self.pool.dtype == np.uint8


def head_page_length(size: int, dtype: DTypeLike) -> int:
    """Return the elements of a pool that one head's page takes."""
    return PAGE * (Q8_0.row_bytes(size) if np.dtype(dtype) == np.uint8 else size)


@dataclass(frozen=True)
class Lookup:
    """`out = scale * table[token] + position_table[position]`.

    A token may be `NOT_FINITE`, fed on before the host has seen it. It is read as token 0.
    """

    batch: Batch
    table: Weights
    scale: float
    position_table: Weights | None
    out: Buffer


@dataclass(frozen=True)
class Turns:
    """`magnitude` times the cosine and sine of `position * frequency`, once for all layers.

    The pairs of a head that are past the last frequency do not turn: they get 1 and 0.
    """

    batch: Batch
    frequencies: Buffer  # float64 [at most size / 2]
    out: Buffer  # float32 [capacity, size]: cosine, sine, cosine, sine...
    magnitude: float = 1.0


@dataclass(frozen=True)
class Product:
    """`out = scale * y`, or `out += scale * y`, for `h = norm(x[rows])` and `y` one of

    `affine(h)`, `activation(affine(h))` and `activation(gate(h)) * affine(h)`.

    With a `cap`, `scale * y` becomes `cap * tanh(scale * y / cap)`.
    """

    count: Buffer
    x: Buffer
    affine: Affine
    out: Buffer
    norm: Normalisation | None = None
    gate: Affine | None = None
    activation: ActivationName | None = None
    scale: float = 1.0
    accumulate: bool = False
    rows: Buffer | None = None  # int32 [out's capacity]: the row of x for each row of out
    cap: float = 0.0


@dataclass(frozen=True)
class Blend:
    """`out = scale * factor * (residual + norm(x) * gate)`, of which only `x` must be there.

    The norm is an RMS norm of each run of `len(norm.weight)` elements alone. A gate has a single
    column, which serves all of x's, or it has one for each of them from `gate_first` on.
    """

    count: Buffer
    x: Buffer
    out: Buffer  # shares no memory with the others
    norm: Normalisation | None = None
    gate: Buffer | None = None
    gate_first: int = 0
    residual: Buffer | None = None
    scale: float = 1.0
    factor: Buffer | None = None  # float32 [1]


@dataclass(frozen=True)
class ProjectQkv:
    """Three products of `norm(x)`. Queries and keys are turned; keys and values go to the pool.

    `head_norms` are RMS norms, with one epsilon, of each query and key head before it is turned.
    `normed_values`, which needs those, gives each value head such a norm too, without a weight. A
    layer that reads another's keys and values has no `key` or `value`, and leaves the pool alone.
    """

    batch: Batch
    x: Buffer
    norm: Normalisation
    query: Affine
    key: Affine | None
    value: Affine | None
    turns: Buffer | None
    kv: KvLayer
    queries: Buffer
    head_norms: tuple[Normalisation, Normalisation] | None = None
    normed_values: bool = False


@dataclass(frozen=True)
class Attend:
    """Each token attends to its sequence's last `window` positions (0: all), its own included.

    A head's sink is one more score in its softmax, not scaled, with a value of zeros.
    """

    batch: Batch
    queries: Buffer
    kv: KvLayer
    scale: float
    window: int
    out: Buffer
    sinks: Buffer | None = None  # float32 [query heads]


@dataclass(frozen=True)
class DeltaRule:
    """A causal convolution of each channel of `x`, SiLU, and then the gated delta rule.

    A sequence keeps `heads.state_length` elements in its row of `states`, from `first` on, in the
    backend's own order. They count as zeros, whatever they are, where a chunk starts at position 0.
    A head's state decays by `exp(rate * softplus(step + step_bias))` at each token, and takes
    `sigmoid(strength)` of its correction.
    """

    batch: Batch
    heads: DeltaHeads
    x: Buffer  # float32 [capacity, heads.channels]
    steps: Buffer  # float32 [capacity, heads.values]
    strengths: Buffer  # float32 [capacity, heads.values]
    filters: Buffer  # float32 [heads.taps, heads.channels]; the last row meets the newest input
    step_biases: Buffer  # float32 [heads.values]
    rates: Buffer  # float32 [heads.values], negative
    states: Buffer  # float32 [sequences, elements]; both `elements` and `first` divide by 16
    first: int
    out: Buffer  # float32 [capacity, heads.values * heads.value_size]


@dataclass(frozen=True)
class ExpertBiases:
    router: Buffer  # float32 [experts]
    gate: Buffer  # float32 [experts * hidden]
    up: Buffer  # float32 [experts * hidden]
    down: Buffer  # float32 [experts * width]


@dataclass(frozen=True)
class MixExperts:
    """`x += scale * sum(share * down(activation(gate(h)) * up(h)))` for `h = norm(x)`.

    The sum is over the `used` experts with the best router scores (the first wins a tie), and the
    shares are the softmax of those scores. The router's format is a float type.

    Scores are `router_scale * router(h)`, or of `router_norm(x)` where there is that. A share is
    then multiplied by its expert's entry in `expert_scales`. With `out`, the scaled sum is written
    there, and `x` stays as it is.
    """

    count: Buffer
    x: Buffer
    norm: Normalisation
    router: Weights
    gate: Weights
    up: Weights
    down: Weights
    used: int
    activation: ActivationName
    scale: float
    biases: ExpertBiases | None = None
    router_norm: Normalisation | None = None
    router_scale: float = 1.0
    expert_scales: Buffer | None = None  # float32 [experts]
    out: Buffer | None = None

    @property
    def affines(self) -> list[Affine]:
        """The router, gate, up and down matrices, each with its bias."""
        names = ("router", "gate", "up", "down")
        return [Affine(getattr(self, name), getattr(self.biases, name, None)) for name in names]

    def routing(self, scores: Buffer) -> Product:
        """Return the product that writes the router's scores, `[capacity, experts]`."""
        router, norm = self.affines[0], self.router_norm or self.norm
        return Product(self.count, self.x, router, scores, norm, scale=self.router_scale)


@dataclass(frozen=True)
class Sample:
    """Choose a token from each row of logits, which stay as they are."""

    count: Buffer
    logits: Buffer  # float32 [capacity, vocabulary]
    settings: Buffer  # SAMPLING [capacity]
    adjustments: Buffer  # ADJUSTMENT [any]; a row's range names each token at most once
    masks: Buffer  # uint32 [capacity, ceil(vocabulary / 32)]: a set bit allows its token
    tokens: Buffer  # int32 [capacity]


@dataclass(frozen=True)
class Randomise:
    """Fill `out` with `pattern`, repeated, and scramble the bits that `free` marks.

    Benchmarks make weights this way: a layout only moves bits, so two packed samples tell which
    bits are codes, whatever the layout.
    """

    pattern: Buffer  # uint32 [period]
    free: Buffer  # uint32 [period]
    seed: int
    out: Buffer  # uint32 [any]


Operation = (
    Lookup
    | Turns
    | Product
    | Blend
    | ProjectQkv
    | Attend
    | DeltaRule
    | MixExperts
    | Sample
    | Randomise
)
