"""The nodes of a fused graph. Each becomes one operation of a backend."""

from dataclasses import dataclass

from fucina.llm.compiler.graph import (
    ActivationName,
    DeltaRule,
    Experts,
    HeadNorm,
    Heads,
    Linear,
    Matrix,
    Node,
    Norm,
    Rope,
    Vector,
)


@dataclass(frozen=True, eq=False)
class Stage(Node):
    """Where a field holds a node of the original graph, only its weights and settings count."""

    @property
    def overwritten(self) -> Node | None:
        """The input whose buffer receives the result, if any."""
        return None


@dataclass(frozen=True, eq=False)
class LookupStage(Stage):
    table: Matrix
    scale: float = 1.0
    position_table: Matrix | None = None


@dataclass(frozen=True, eq=False)
class TurnsStage(Stage):
    rope: Rope


@dataclass(frozen=True, eq=False)
class ProductStage(Stage):
    """Inputs: x, and the residual to add to, if any."""

    linear: Linear
    norm: Norm | None = None
    gate: Linear | None = None
    activation: ActivationName | None = None
    scale: float = 1.0
    cap: float = 0.0

    @property
    def overwritten(self) -> Node | None:
        return self.inputs[1] if len(self.inputs) > 1 else None

    @property
    def bare(self) -> bool:
        """Whether nothing follows the matrix and its bias yet."""
        return self.activation is None and self.scale == 1 and not (self.cap or self.overwritten)


@dataclass(frozen=True, eq=False)
class BlendStage(Stage):
    """Inputs: x; then the gate, if `gate_first` is set; then the residual, if `added`."""

    norm: Norm | HeadNorm | None = None
    gate_first: int | None = None
    added: bool = False
    scale: float = 1.0
    factor: Vector | None = None


@dataclass(frozen=True, eq=False)
class KvCache:
    """Stands for one layer's keys and values, which later layers may read too."""

    heads: Heads


@dataclass(frozen=True, eq=False)
class QkvStage(Stage):
    """Inputs: x, and the turns, if any. Its result is the queries.

    Without `key` and `value`, its last input is the stage that has filled its `cache`.
    """

    norm: Norm
    query: Linear
    key: Linear | None
    value: Linear | None
    cache: KvCache
    query_norm: HeadNorm | None = None
    key_norm: HeadNorm | None = None
    normed_values: bool = False

    @property
    def heads(self) -> Heads:
        return self.cache.heads

    @property
    def turns(self) -> TurnsStage | None:
        return next((x for x in self.inputs if isinstance(x, TurnsStage)), None)


@dataclass(frozen=True, eq=False)
class AttendStage(Stage):
    """Input: the `QkvStage` whose keys and values it reads."""

    scale: float
    window: int
    sinks: Vector | None = None


@dataclass(frozen=True, eq=False)
class DeltaStage(Stage):
    """Inputs: those of its rule."""

    rule: DeltaRule


@dataclass(frozen=True, eq=False)
class ExpertsStage(Stage):
    """Input: what the norms read. If `in_place`, that is also the residual to add to."""

    norm: Norm
    experts: Experts
    scale: float
    in_place: bool = True
    router_norm: Norm | None = None
    router_scale: float = 1.0

    @property
    def overwritten(self) -> Node | None:
        return self.inputs[0] if self.in_place else None
