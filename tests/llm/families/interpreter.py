"""Evaluates a graph in float64 NumPy, so that families are tested apart from the runtime."""

import numpy as np

from fucina.llm.compiler import graph as ops
from fucina.llm.families import build_graph
from tests.llm.ggufs import weights

_ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


def interpret(file, token_ids):
    """Return the logits of a GGUF file's graph, as [tokens, vocabulary]."""

    def load(weight):
        if weight is None:
            return 0.0
        values = weights(file, weight.tensor).astype(np.float64)
        if isinstance(weight, ops.Vector):
            return values[weight.first : weight.first + weight.size]
        return values[..., weight.first_row : weight.first_row + weight.rows, :]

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
            heads = x.reshape(len(x), -1, node.weight.size)
            size = np.sqrt((heads * heads).mean(-1, keepdims=True) + node.epsilon)
            return (heads / size * load(node.weight)).reshape(x.shape)
        case ops.Linear():
            return x @ load(node.matrix).T + load(node.bias)
        case ops.Activation():
            return _ACTIVATIONS[node.function](x)
        case ops.Add():
            return x + inputs[1]
        case ops.Multiply():
            return x * inputs[1]
        case ops.Scale():
            return x * node.factor
        case ops.Rotary():
            return _rotary(x, node.rope, load(node.rope.divisors) if node.rope.divisors else 1.0)
        case ops.Attention():
            return _attention(node, *inputs)
        case ops.Experts():
            return _experts(node, x, load)
    raise NotImplementedError(node)


def _rotary(x, rope, divisors):
    speeds = rope.base ** (-np.arange(0, rope.size, 2) / rope.size) / (rope.scale * divisors)
    turns = np.exp(1j * np.outer(np.arange(len(x)), speeds))
    if rope.halves:
        halves = x.reshape(len(x), -1, 2, rope.size // 2)
        turned = (halves[:, :, 0] + 1j * halves[:, :, 1]) * turns[:, np.newaxis]
        return np.stack([turned.real, turned.imag], axis=2).reshape(x.shape)
    pairs = x.view(np.complex128).reshape(len(x), -1, rope.size // 2)
    return (pairs * turns[:, np.newaxis]).view(np.float64).reshape(x.shape)


def _attention(node, q, k, v):
    q, k, v = (x.reshape(len(x), -1, node.heads.size) for x in (q, k, v))
    k, v = (np.repeat(x, node.heads.query // node.heads.kv, axis=1) for x in (k, v))
    age = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    seen = (age >= 0) & (age < (node.window or len(q)))
    scores = np.where(seen, np.einsum("thd,shd->hts", q, k) * node.scale, -np.inf)
    return np.einsum("hts,shd->thd", np.exp(log_softmax(scores)), v).reshape(len(q), -1)


def _experts(node, x, load):
    scores = x @ load(node.router).T
    cut = np.sort(scores)[:, -node.used, np.newaxis]
    mix = np.exp(log_softmax(np.where(scores >= cut, scores, -np.inf)))
    hidden = _ACTIVATIONS[node.function](x @ load(node.gate).mT) * (x @ load(node.up).mT)
    return np.einsum("te,etd->td", mix, hidden @ load(node.down).mT)
