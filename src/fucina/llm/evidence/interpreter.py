"""Evaluates a model's graph in float64 NumPy, with none of the passes, layouts or kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fucina.device.buffer import Array
from fucina.llm.compiler import graph as ops
from fucina.llm.compiler.rotary import frequencies
from fucina.llm.families import build_graph
from fucina.llm.gguf import GgufFile
from fucina.llm.kernels import reference

_PIECE = 1 << 24  # Weights that are widened at a time.
TIED = 0.02
"""Experts tie if their scores differ by less than this share of the scores' standard deviation."""


class Tie(NamedTuple):
    router: str
    position: int


@dataclass
class Routing:
    """Where the last expert that is used ties with the next, rounding may pick either."""

    swapped: frozenset[Tie] = frozenset()
    """The ties at which the next one is to be taken."""
    gaps: dict[Tie, float] = field(default_factory=dict)
    """Every tie that was met."""

    def choose(self, router: str, scores: Array, used: int) -> Array:
        """Return which experts each token uses, as booleans in the shape of `scores`."""
        ranked = np.argsort(-scores, axis=1, kind="stable")
        for position, (row, ranks) in enumerate(zip(scores, ranked, strict=True)):
            pair = ranks[used - 1 : used + 1]
            if len(pair) == 2 and (gap := row[pair[0]] - row[pair[1]]) <= TIED * row.std():
                self.gaps[tie := Tie(router, position)] = gap
                if tie in self.swapped:
                    pair[0] = pair[1]
        chosen = np.zeros(scores.shape, bool)
        np.put_along_axis(chosen, ranked[:, :used], True, axis=1)
        return chosen


def interpret(file: GgufFile, token_ids: Sequence[int], routing: Routing | None = None) -> Array:
    """Return the logits of a GGUF file's graph, as [tokens, vocabulary], in a context that long."""
    nodes, weights = build_graph(file.metadata, file.tensors).nodes, _Weights(file)
    last_reader = {x: node for node in nodes for x in node.inputs}
    results: dict[ops.Node, Array] = {}
    for node in nodes:
        inputs = [results[x] for x in node.inputs]
        if isinstance(node, ops.Experts):
            results[node] = _experts(node, inputs[0], inputs[-1], weights, routing or Routing())
        else:
            results[node] = _evaluate(node, inputs, weights, token_ids)
        for x in node.inputs:
            if last_reader[x] is node:
                results.pop(x, None)
    return results[node]


def log_softmax(x: Array) -> Array:
    shifted = x.astype(np.float64) - x.max(-1, keepdims=True)
    normalised: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return normalised


class _Weights:
    def __init__(self, file: GgufFile) -> None:
        self._file = file

    def vector(self, vector: ops.Vector | None, absent: float = 0.0) -> Array:
        if vector is None:
            return np.array(absent)
        rows = np.arange(self._file.tensors[vector.tensor].rows)
        values: Array = self._stored(vector.tensor, rows).ravel()[vector.sources()]
        return values

    def rows(self, matrix: ops.Matrix, first: int, count: int) -> Array:
        return self._stored(matrix.tensor, matrix.sources(first, count))

    def times(self, x: Array, matrix: ops.Matrix, expert: int = 0) -> Array:
        step, start = max(_PIECE // matrix.columns, 1), expert * matrix.rows
        pieces = (
            x @ self.rows(matrix, start + first, min(step, matrix.rows - first)).T
            for first in range(0, matrix.rows, step)
        )
        return np.concatenate([*pieces], axis=1)

    def _stored(self, tensor: str, rows: Array) -> Array:
        first = int(rows.min())
        blocks = self._file.read_rows(tensor, first, int(rows.max()) + 1 - first)[rows - first]
        return reference.weight_values(self._file.tensors[tensor].format, blocks)


def _evaluate(node: ops.Node, inputs: list[Array], weights: _Weights, ids: Sequence[int]) -> Any:
    if isinstance(node, ops.Embed):
        rows = ids if node.index == "token" else range(len(ids))
        return np.concatenate([weights.rows(node.table, row, 1) for row in rows])
    x, load = inputs[0], weights.vector
    match node:
        case ops.Norm():
            x = x - x.mean(-1, keepdims=True) if node.kind == "layer" else x
            size = np.sqrt((x * x).mean(-1, keepdims=True) + node.epsilon)
            return x / size * load(node.weight) + load(node.bias)
        case ops.HeadNorm():
            heads = x.reshape(len(x), -1, node.size)
            size = np.sqrt((heads * heads).mean(-1, keepdims=True) + node.epsilon)
            return (heads / size * load(node.weight, absent=1)).reshape(x.shape)
        case ops.Linear():
            return weights.times(x, node.matrix) + load(node.bias)
        case ops.Activation():
            return reference.activate(x, node.function)
        case ops.Add():
            return x + inputs[1]
        case ops.Multiply():
            return x * inputs[1]
        case ops.Scale():
            return x * node.factor
        case ops.ScaleByWeight():
            return x * load(node.factor)
        case ops.SoftCap():
            return reference.soft_cap(x, node.cap)
        case ops.Slice():
            return x[:, node.first : node.first + node.width]
        case ops.Rotary():
            return _rotary(x, node.rope, frequencies(node.rope, len(x), load))
        case ops.Attention():
            return _attention(node, inputs, load(node.sinks, absent=-np.inf))
        case ops.DeltaRule():
            x = reference.convolve(x, load(node.filters).reshape(node.heads.taps, -1))
            steps = inputs[1] + load(node.step_biases)
            return reference.delta_rule(node.heads, x, steps, load(node.rates), inputs[2])
    raise NotImplementedError(node)


def _rotary(x: Array, rope: ops.Rope, speeds: Array) -> Array:
    turns = rope.magnitude * np.exp(1j * np.outer(np.arange(len(x)), speeds))
    heads, pairs = x.reshape(len(x), -1, rope.head_size).copy(), np.arange(rope.size // 2)
    real, imaginary = (pairs, pairs + len(pairs)) if rope.halves else (2 * pairs, 2 * pairs + 1)
    turned = (heads[..., real] + 1j * heads[..., imaginary]) * turns[:, np.newaxis]
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    return heads.reshape(x.shape)


def _attention(node: ops.Attention, inputs: list[Array], sinks: Array) -> Any:
    q, k, v = (x.reshape(len(x), -1, node.heads.size) for x in inputs)
    k, v = (np.repeat(x, node.heads.query // node.heads.kv, axis=1) for x in (k, v))
    age = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    seen = (age >= 0) & (age < (node.window or len(q)))
    scores = np.where(seen, np.einsum("thd,shd->hts", q, k) * node.scale, -np.inf)
    totals = np.logaddexp(np.logaddexp.reduce(scores, axis=-1), np.reshape(sinks, (-1, 1)))
    return np.einsum("hts,shd->thd", np.exp(scores - totals[..., None]), v).reshape(len(q), -1)


def _experts(
    node: ops.Experts, x: Array, routed_by: Array, weights: _Weights, routing: Routing
) -> Array:
    def apply(name: str, h: Array, expert: int) -> Any:
        y = weights.times(h, getattr(node, name), expert)
        bias = weights.vector(getattr(node.biases, name, None))
        return y + bias.reshape(-1, y.shape[1])[expert] if node.biases else y

    scores = apply("router", routed_by, 0)
    chosen = routing.choose(node.router.tensor, scores, node.used)
    mix = np.exp(log_softmax(np.where(chosen, scores, -np.inf)))
    mix *= weights.vector(node.scales, absent=1)
    mixed = np.zeros_like(x)
    for expert in np.flatnonzero(mix.any(axis=0)).tolist():
        h = x[tokens := mix[:, expert] != 0]
        gated = reference.apply_gate(
            apply("gate", h, expert), apply("up", h, expert), node.function
        )
        mixed[tokens] += mix[tokens, expert, np.newaxis] * apply("down", gated, expert)
    return mixed
