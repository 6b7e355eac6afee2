"""The nodes of a fused graph. Each becomes one operation of a backend."""

from dataclasses import dataclass

from fucina.llm.compiler.graph import (
    ActivationName,
    Experts,
    HeadNorm,
    Heads,
    Linear,
    Matrix,
    Node,
    Norm,
    Rope,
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

    @property
    def overwritten(self) -> Node | None:
        return self.inputs[1] if len(self.inputs) > 1 else None

    @property
    def bare(self) -> bool:
        """Whether nothing follows the matrix and its bias yet."""
        return self.activation is None and self.scale == 1 and self.overwritten is None


@dataclass(frozen=True, eq=False)
class QkvStage(Stage):
    """Inputs: x, and the turns, if any. Its result is the queries."""

    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    heads: Heads
    query_norm: HeadNorm | None = None
    key_norm: HeadNorm | None = None


@dataclass(frozen=True, eq=False)
class AttendStage(Stage):
    """Input: the `QkvStage` whose keys and values it reads."""

    scale: float
    window: int


@dataclass(frozen=True, eq=False)
class ExpertsStage(Stage):
    """Input: the residual, which is also what the norm reads."""

    norm: Norm
    experts: Experts
    scale: float

    @property
    def overwritten(self) -> Node | None:
        return self.inputs[0]
