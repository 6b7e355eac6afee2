"""Fusion. Each pass is a rule that looks at one node, whose inputs are already rewritten."""

from collections.abc import Callable
from dataclasses import replace
from graphlib import TopologicalSorter

from fucina.errors import UnsupportedError
from fucina.llm.compiler import graph as g
from fucina.llm.compiler.graph import Node
from fucina.llm.compiler.stages import (
    AttendStage,
    BlendStage,
    DeltaStage,
    ExpertsStage,
    KvCache,
    LookupStage,
    ProductStage,
    QkvStage,
    Stage,
    TurnsStage,
)

Rule = Callable[[Node], Node | None]


def fuse(graph: g.Graph) -> list[Stage]:
    """Return a model's stages in order of execution. The last gives the logits."""
    rules: list[Rule] = [
        fuse_embeddings,
        fuse_norm_into_product,
        fuse_activation,
        fuse_gate_with_up,
        fuse_scale,
        fuse_residual,
        fuse_experts,
        FuseAttention(),
        stage_delta_rule,
        fuse_blend,
    ]
    rewritten: dict[Node, Node] = {}
    for original in graph.nodes:
        node = replace(original, inputs=tuple(rewritten[x] for x in original.inputs))
        for rule in rules:
            node = rule(node) or node
        rewritten[original] = node

    stages = []
    for node in _schedule(rewritten[graph.nodes[-1]]):
        if not isinstance(node, Stage):
            raise UnsupportedError(
                f"No kernel computes this model's {type(node).__name__} where it stands."
            )
        stages.append(node)
    return stages


def fuse_embeddings(node: Node) -> Node | None:
    match node:
        case g.Embed(index="token"):
            return LookupStage(node.width, (), node.table)
        case g.Scale(inputs=[LookupStage(position_table=None) as lookup]):
            return replace(lookup, scale=lookup.scale * node.factor)
        case g.Add(
            inputs=[LookupStage(position_table=None) as lookup, g.Embed(index="position") as places]
        ):
            return replace(lookup, position_table=places.table)
    return None


def fuse_norm_into_product(node: Node) -> Node | None:
    match node:
        case g.Linear(inputs=[g.Norm() as norm]):
            return ProductStage(node.width, norm.inputs, node, norm)
        case g.Linear():
            return ProductStage(node.width, node.inputs, node)
    return None


def fuse_activation(node: Node) -> Node | None:
    match node:
        case g.Activation(inputs=[ProductStage(bare=True) as product]):
            return replace(product, activation=node.function)
    return None


def fuse_gate_with_up(node: Node) -> Node | None:
    match node:
        case g.Multiply(
            inputs=[
                ProductStage(activation=str(), gate=None, scale=1, cap=0, overwritten=None) as gate,
                ProductStage(bare=True) as up,
            ]
        ) if _same_input(gate, up):
            return replace(up, gate=gate.linear, activation=gate.activation)
    return None


def fuse_scale(node: Node) -> Node | None:
    match node:
        case g.Scale(inputs=[ProductStage(cap=0, overwritten=None) | BlendStage() as stage]):
            return replace(stage, scale=stage.scale * node.factor)
        case g.SoftCap(inputs=[ProductStage(cap=0, overwritten=None) as product]):
            return replace(product, cap=node.cap)
    return None


def fuse_residual(node: Node) -> Node | None:
    match node:
        case g.Add(inputs=[residual, ProductStage(inputs=[x]) as product]) if residual is not x:
            return replace(product, inputs=(x, residual))
    return None


def fuse_experts(node: Node) -> Node | None:
    if not isinstance(node, g.Add):
        return None
    (residual, branch), scale = node.inputs, 1.0
    if isinstance(branch, g.Scale):
        scale, branch = branch.factor, branch.inputs[0]
    match branch:
        case g.Experts(inputs=[g.Norm(inputs=[x]) as norm]) if x is residual:
            return ExpertsStage(node.width, (residual,), norm, branch, scale)
    return None


def stage_delta_rule(node: Node) -> Node | None:
    return DeltaStage(node.width, node.inputs, node) if isinstance(node, g.DeltaRule) else None


def fuse_blend(node: Node) -> Node | None:
    """Gather what no product has taken in: a norm, then a gate, a residual and a factor."""
    match node:
        case g.Multiply(inputs=[x, gate]):
            first, gate = (gate.first, gate.inputs[0]) if isinstance(gate, g.Slice) else (0, gate)
            blend = _blend_of(x)
            return replace(blend, inputs=(*blend.inputs, _staged(gate)), gate_first=first)
        case g.Add(inputs=[residual, branch]):
            blend = _blend_of(branch)
            if isinstance(branch, BlendStage) and _only_gated(branch):
                blend = branch
            return replace(blend, inputs=(*blend.inputs, _staged(residual)), added=True)
        case g.ScaleByWeight(inputs=[BlendStage(factor=None) as blend]):
            return replace(blend, factor=node.factor)
    return None


def _only_gated(blend: BlendStage) -> bool:
    return not blend.added and blend.scale == 1 and blend.factor is None


def _blend_of(node: Node) -> BlendStage:
    match node:
        case g.Norm(kind="rms", inputs=[x]) | g.HeadNorm(weight=g.Vector(), inputs=[x]):
            return BlendStage(node.width, (_staged(x),), node)
    return BlendStage(node.width, (_staged(node),))


def _staged(node: Node) -> Node:
    """Give a stage of its own to a node that was waiting to be taken into its reader's."""
    match node:
        case g.Norm(kind="rms") | g.HeadNorm(weight=g.Vector()):
            return _blend_of(node)
        case g.Experts(inputs=[g.Norm(inputs=[x]) as norm]):
            return ExpertsStage(node.width, (x,), norm, node, 1.0, in_place=False)
        case g.Experts(
            inputs=[g.Norm(inputs=[x]) as norm, g.Scale(inputs=[g.Norm() as own]) as scaled]
        ) if own.inputs[0] is x:
            stage = ExpertsStage(node.width, (x,), norm, node, 1.0, in_place=False)
            return replace(stage, router_norm=own, router_scale=scaled.factor)
    return node


class FuseAttention:
    """Joins the three products, the heads' norms, the rotation and the write to the pool."""

    def __init__(self) -> None:
        self._turns: dict[g.Rope, TurnsStage] = {}  # All layers share them.
        self._keepers: dict[tuple[Node, ...], QkvStage] = {}  # By their keys and values.

    def __call__(self, node: Node) -> Node | None:
        if not isinstance(node, g.Attention):
            return None
        q, k, v = node.inputs
        rope, query_norm, key_norm, normed_values = None, None, None, False
        if isinstance(q, g.Rotary) and isinstance(k, g.Rotary) and q.rope == k.rope:
            rope, q, k = q.rope, q.inputs[0], k.inputs[0]
        if isinstance(q, g.HeadNorm) and isinstance(k, g.HeadNorm) and q.epsilon == k.epsilon:
            query_norm, key_norm, q, k = q, k, q.inputs[0], k.inputs[0]
            if isinstance(v, g.HeadNorm) and (v.weight, v.epsilon) == (None, key_norm.epsilon):
                normed_values, v = True, v.inputs[0]
        # An earlier layer with the same keys and values has left this one only its queries.
        keeper = self._keepers.get(node.inputs[1:])
        match q, k, v:
            case ProductStage(bare=True, norm=g.Norm() as norm) as query, _, _ if keeper:
                own = norm, query.linear, None, None, keeper.cache
                qkv = QkvStage(node.width, query.inputs, *own, query_norm, key_norm=query_norm)
                qkv = self._turned(qkv, rope)
                qkv = replace(qkv, inputs=(*qkv.inputs, keeper))
            case (
                ProductStage(bare=True, norm=g.Norm() as norm) as query,
                ProductStage(bare=True) as key,
                ProductStage(bare=True) as value,
            ) if _same_input(query, key) and _same_input(query, value):
                parts = norm, query.linear, key.linear, value.linear, KvCache(node.heads)
                qkv = QkvStage(
                    node.width, query.inputs, *parts, query_norm, key_norm, normed_values
                )
                qkv = self._keepers[node.inputs[1:]] = self._turned(qkv, rope)
            case _:
                return None
        return AttendStage(node.width, (qkv,), node.scale, node.window, node.sinks)

    def _turned(self, qkv: QkvStage, rope: g.Rope | None) -> QkvStage:
        if rope is None:
            return qkv
        turns = self._turns.setdefault(rope, TurnsStage(rope.head_size, (), rope))
        qkv = replace(qkv, inputs=(*qkv.inputs, turns))
        return _pair_halves(qkv, rope.size) if rope.halves else qkv


def _pair_halves(qkv: QkvStage, turned: int) -> QkvStage:
    """Reorder the weights so that rotary partners are neighbours, the one order kernels know.

    Scores do not change, since queries and keys are reordered alike.
    """

    def vector(weight: g.Vector | None) -> g.Vector | None:
        return replace(weight, paired=qkv.heads.size, turned=turned) if weight else None

    def linear(node: g.Linear) -> g.Linear:
        matrix = replace(node.matrix, paired=qkv.heads.size, turned=turned)
        return replace(node, matrix=matrix, bias=vector(node.bias))

    query_norm, key_norm = (
        replace(norm, weight=vector(norm.weight)) if norm else None
        for norm in (qkv.query_norm, qkv.key_norm)
    )
    query, key = linear(qkv.query), linear(qkv.key) if qkv.key else None
    return replace(qkv, query=query, key=key, query_norm=query_norm, key_norm=key_norm)


def _same_input(a: ProductStage, b: ProductStage) -> bool:
    return a.inputs[0] is b.inputs[0] and a.norm is b.norm


def _schedule(output: Node) -> list[Node]:
    """Return what `output` depends on, each node after its inputs."""
    needs: dict[Node, tuple[Node, ...]] = {}
    pending = [output]
    while pending:
        node = pending.pop()
        if node not in needs:
            needs[node] = node.inputs
            pending += node.inputs
    return list(TopologicalSorter(needs).static_order())
