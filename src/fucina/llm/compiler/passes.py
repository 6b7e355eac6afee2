"""Fusion. Each pass is a rule that looks at one node, whose inputs are already rewritten."""

from collections.abc import Callable
from dataclasses import replace
from graphlib import TopologicalSorter

from fucina.errors import UnsupportedError
from fucina.llm.compiler import graph as g
from fucina.llm.compiler.graph import Node
from fucina.llm.compiler.stages import (
    AttendStage,
    ExpertsStage,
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
                ProductStage(activation=str(), gate=None, scale=1, overwritten=None) as gate,
                ProductStage(bare=True) as up,
            ]
        ) if _same_input(gate, up):
            return replace(up, gate=gate.linear, activation=gate.activation)
    return None


def fuse_scale(node: Node) -> Node | None:
    match node:
        case g.Scale(inputs=[ProductStage(overwritten=None) as product]):
            return replace(product, scale=product.scale * node.factor)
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


class FuseAttention:
    """Joins the three products, the heads' norms, the rotation and the write to the pool."""

    def __init__(self) -> None:
        self._turns: dict[g.Rope, TurnsStage] = {}  # All layers share them.

    def __call__(self, node: Node) -> Node | None:
        if not isinstance(node, g.Attention):
            return None
        q, k, v = node.inputs
        rope, query_norm, key_norm = None, None, None
        if isinstance(q, g.Rotary) and isinstance(k, g.Rotary) and q.rope == k.rope:
            rope, q, k = q.rope, q.inputs[0], k.inputs[0]
        if isinstance(q, g.HeadNorm) and isinstance(k, g.HeadNorm) and q.epsilon == k.epsilon:
            query_norm, key_norm, q, k = q, k, q.inputs[0], k.inputs[0]
        match q, k, v:
            case (
                ProductStage(bare=True, norm=g.Norm() as norm) as query,
                ProductStage(bare=True) as key,
                ProductStage(bare=True) as value,
            ) if _same_input(query, key) and _same_input(query, value):
                parts = query.linear, key.linear, value.linear, node.heads, query_norm, key_norm
                qkv = QkvStage(node.width, query.inputs, norm, *parts)
                qkv = self._turned(qkv, rope) if rope else qkv
                return AttendStage(node.width, (qkv,), node.scale, node.window)
        return None

    def _turned(self, qkv: QkvStage, rope: g.Rope) -> QkvStage:
        turns = self._turns.setdefault(rope, TurnsStage(rope.size, (), rope))
        qkv = replace(qkv, inputs=(*qkv.inputs, turns))
        return pair_halves(qkv) if rope.halves else qkv


def pair_halves(qkv: QkvStage) -> QkvStage:
    """Reorder the weights so that rotary partners are neighbours, the one order kernels know.

    Scores do not change, since queries and keys are reordered alike.
    """
    size = qkv.heads.size
    query, key = (
        replace(
            linear,
            matrix=replace(linear.matrix, paired=size),
            bias=replace(linear.bias, paired=size) if linear.bias else None,
        )
        for linear in (qkv.query, qkv.key)
    )
    query_norm, key_norm = (
        replace(norm, weight=replace(norm.weight, paired=size)) if norm else None
        for norm in (qkv.query_norm, qkv.key_norm)
    )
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
