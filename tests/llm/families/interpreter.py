"""Evaluates a graph in float64 NumPy, so that families are tested apart from the runtime."""

import numpy as np

from fucina.llm.compiler import graph as ops
from fucina.llm.compiler.rotary import frequencies
from fucina.llm.families import build_graph
from fucina.llm.kernels import reference
from tests.llm.ggufs import weights


def interpret(file, token_ids):
    """Return the logits of a GGUF file's graph, as [tokens, vocabulary], in a context that long."""

    def load(weight):
        if weight is None:
            return 0.0
        values = weights(file, weight.tensor).astype(np.float64)
        if isinstance(weight, ops.Vector):
            return values.ravel()[weight.sources()]
        rows = values.reshape(-1, weight.columns)[
            weight.sources(0, max(weight.experts, 1) * weight.rows)
        ]
        return rows.reshape(weight.experts, weight.rows, -1) if weight.experts else rows

    results = {}
    for node in build_graph(file.metadata, file.tensors).nodes:
        results[node] = _evaluate(node, [results[x] for x in node.inputs], load, list(token_ids))
    return results[node]


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _evaluate(node, inputs, load, token_ids):
    x = inputs[0] if inputs else None
    match node:
        case ops.Embed():
            return load(node.table)[token_ids if node.index == "token" else range(len(token_ids))]
        case ops.Norm():
            x = x - x.mean(-1, keepdims=True) if node.kind == "layer" else x
            size = np.sqrt((x * x).mean(-1, keepdims=True) + node.epsilon)
            return x / size * load(node.weight) + load(node.bias)
        case ops.HeadNorm():
            heads = x.reshape(len(x), -1, node.size)
            size = np.sqrt((heads * heads).mean(-1, keepdims=True) + node.epsilon)
            return (heads / size * (load(node.weight) if node.weight else 1)).reshape(x.shape)
        case ops.Linear():
            return x @ load(node.matrix).T + load(node.bias)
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
            return _attention(node, *inputs, load(node.sinks) if node.sinks else -np.inf)
        case ops.DeltaRule():
            x = reference.convolve(x, load(node.filters).reshape(node.heads.taps, -1))
            steps = inputs[1] + load(node.step_biases)
            return reference.delta_rule(node.heads, x, steps, load(node.rates), inputs[2])
        case ops.Experts():
            return _experts(node, x, inputs[-1], load)
    raise NotImplementedError(node)


def _rotary(x, rope, speeds):
    turns = rope.magnitude * np.exp(1j * np.outer(np.arange(len(x)), speeds))
    heads, pairs = x.reshape(len(x), -1, rope.head_size).copy(), np.arange(rope.size // 2)
    real, imaginary = (pairs, pairs + len(pairs)) if rope.halves else (2 * pairs, 2 * pairs + 1)
    turned = (heads[..., real] + 1j * heads[..., imaginary]) * turns[:, np.newaxis]
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    return heads.reshape(x.shape)


def _attention(node, q, k, v, sinks):
    q, k, v = (x.reshape(len(x), -1, node.heads.size) for x in (q, k, v))
    k, v = (np.repeat(x, node.heads.query // node.heads.kv, axis=1) for x in (k, v))
    age = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    seen = (age >= 0) & (age < (node.window or len(q)))
    scores = np.where(seen, np.einsum("thd,shd->hts", q, k) * node.scale, -np.inf)
    totals = np.logaddexp(np.logaddexp.reduce(scores, axis=-1), np.reshape(sinks, (-1, 1)))
    return np.einsum("hts,shd->thd", np.exp(scores - totals[..., None]), v).reshape(len(q), -1)


def _experts(node, x, routed_by, load):
    def apply(name, h):
        bias = (
            load(getattr(node.biases, name)).reshape(node.up.experts, 1, -1) if node.biases else 0
        )
        return h @ load(getattr(node, name)).mT + bias

    scores = routed_by @ load(node.router).T + load(node.biases and node.biases.router)
    cut = np.sort(scores)[:, -node.used, np.newaxis]
    mix = np.exp(log_softmax(np.where(scores >= cut, scores, -np.inf)))
    mix *= load(node.scales) if node.scales else 1
    hidden = reference.apply_gate(apply("gate", x), apply("up", x), node.function)
    return np.einsum("te,etd->td", mix, apply("down", hidden))
