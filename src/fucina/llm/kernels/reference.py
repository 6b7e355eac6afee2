"""What each operation computes, in plain float64 NumPy. Nothing here is shared with a kernel."""

import numpy as np

from fucina.device.buffer import Array
from fucina.llm.compiler.graph import DeltaHeads
from fucina.llm.formats import Format
from fucina.llm.kernels.operations import NOT_FINITE


def weight_values(weight_format: Format, blocks: Array) -> Array:
    """Return the values of GGUF rows, as the `gguf` package reads them."""
    from gguf import GGMLQuantizationType, quants

    values = quants.dequantize(blocks, GGMLQuantizationType(weight_format.ggml_type))
    return values.astype(np.float64)


def normalise(x: Array, kind: str, epsilon: float, weight: Array, bias: Array | None) -> Array:
    x = x.astype(np.float64)
    if kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    scaled: Array = x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + epsilon) * weight
    return scaled if bias is None else scaled + bias


def activate(x: Array, function: str) -> Array:
    inner = np.sqrt(2 / np.pi) * (x + 0.044715 * x**3) if function == "gelu_tanh" else x / 2
    activated: Array = (1 if function == "sigmoid" else x) * (1 + np.tanh(inner)) / 2
    return activated


def apply_gate(gate: Array, up: Array, function: str) -> Array:
    if function == "clamped_swiglu":
        gate, up = np.minimum(gate, 7), np.clip(up, -7, 7) + 1
        gated: Array = gate * activate(1.702 * gate, "sigmoid") * up
    else:
        gated = activate(gate, function) * up
    return gated


def soft_cap(x: Array, cap: float) -> Array:
    capped: Array = cap * np.tanh(x / cap)
    return capped


def turns(positions: Array, frequencies: Array, magnitude: float = 1.0, size: int = 0) -> Array:
    """Return `[tokens, size]`: the cosine and sine of each angle, side by side."""
    units = np.ones((len(positions), size // 2 or len(frequencies)), np.complex128)
    units[:, : len(frequencies)] = magnitude * np.exp(1j * np.outer(positions, frequencies))
    return units.view(np.float64)


def rotate(x: Array, token_turns: Array) -> Array:
    """Turn each pair of neighbours in `[tokens, heads, size]`."""
    pairs = x.astype(np.float64).view(np.complex128)
    turned: Array = pairs * token_turns.astype(np.float64).view(np.complex128)[:, None]
    return turned.view(np.float64)


def attend(
    query: Array, keys: Array, values: Array, scale: float, sinks: Array | None = None
) -> Array:
    """Attend from one token's `[heads, size]` over `[positions, kv heads, size]`."""
    group = len(query) // keys.shape[1]
    keys, values = (np.repeat(part.astype(np.float64), group, axis=1) for part in (keys, values))
    scores = scale * np.einsum("hd,phd->hp", query.astype(np.float64), keys)
    shares = softmax(scores if sinks is None else np.column_stack([scores, sinks]))
    mixed: Array = np.einsum("hp,phd->hd", shares[:, : len(keys)], values)
    return mixed


def convolve(x: Array, filters: Array) -> Array:
    """Filter each channel of a whole sequence, `[positions, channels]`, and apply SiLU."""
    padded = np.pad(x.astype(np.float64), ((len(filters) - 1, 0), (0, 0)))
    sums = np.sum([padded[tap : tap + len(x)] * row for tap, row in enumerate(filters)], axis=0)
    return activate(sums, "silu")


def delta_rule(heads: DeltaHeads, x: Array, steps: Array, rates: Array, strengths: Array) -> Array:
    """Run a whole sequence, whose `x` is convolved and whose `steps` have their biases."""
    split = 2 * heads.keys * heads.key_size
    pairs = x[:, :split].reshape(len(x), 2, heads.keys, -1)
    pairs = pairs / np.sqrt((pairs**2).sum(axis=-1, keepdims=True) + 1e-6)
    pairs = pairs[:, :, np.arange(heads.values) % heads.keys]
    values = x[:, split:].reshape(len(x), heads.values, -1)
    decays = np.exp(rates * np.logaddexp(0, steps.astype(np.float64)))
    shares = activate(strengths.astype(np.float64), "sigmoid")
    state, out = np.zeros((heads.values, heads.key_size, heads.value_size)), np.empty_like(values)
    for t, (query, key) in enumerate(pairs):
        state *= decays[t, :, None, None]
        correction = values[t] - np.einsum("hk,hkv->hv", key, state)
        state += np.einsum("h,hk,hv->hkv", shares[t], key, correction)
        out[t] = np.einsum("hk,hkv->hv", query, state) / np.sqrt(heads.key_size)
    return out.reshape(len(x), -1)


def softmax(scores: Array) -> Array:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Array = weights / weights.sum(axis=-1, keepdims=True)
    return shares


def mix_experts(
    h: Array,
    router: Array,
    networks: tuple[Array, Array, Array],
    used: int,
    function: str,
    biases: tuple[Array, Array, Array] | None = None,
    expert_scales: Array | None = None,
    all_scores: Array | None = None,
) -> Array:
    """`networks` holds the gate, up and down matrices, each with the experts outermost.

    `all_scores`, `[tokens, experts]`, are for a router that is more than its matrix times `h`.
    """
    gate, up, down = networks
    gate_bias, up_bias, down_bias = biases or np.zeros((3, len(router)))
    factors = np.ones(len(router)) if expert_scales is None else expert_scales
    mixed = np.zeros_like(h)
    for token, row in enumerate(h):
        scores = router @ row if all_scores is None else all_scores[token]
        chosen = np.argsort(-scores, kind="stable")[:used]
        for expert, share in zip(chosen, softmax(scores[chosen]), strict=True):
            gates, ups = gate[expert] @ row + gate_bias[expert], up[expert] @ row + up_bias[expert]
            output = down[expert] @ apply_gate(gates, ups, function) + down_bias[expert]
            mixed[token] += share * factors[expert] * output
    return mixed


def token_probabilities(logits: Array, settings: np.void, adjustments: Array, mask: Array) -> Array:
    """Return the distribution that a row is drawn from.

    Adjustments come first, then the mask, temperature, top-k, top-p and min-p. Each filter keeps
    all tokens that tie with its last one.
    """
    scores = logits.astype(np.float64)
    for token, penalty, bias in adjustments:
        score = scores[token]
        scores[token] = (score / penalty if score > 0 else score * penalty) + bias
    if settings["masked"]:
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(scores)]
        scores[allowed == 0] = -np.inf
    if not np.isfinite(logits).all() or not np.isfinite(scores.max()):
        return np.zeros_like(scores)
    if settings["temperature"] == 0:
        return np.where(np.arange(len(scores)) == scores.argmax(), 1.0, 0.0)

    if 0 < settings["top_k"] < len(scores):
        scores[scores < np.sort(scores)[-settings["top_k"]]] = -np.inf
    shares = softmax(scores / settings["temperature"])
    if settings["top_p"] < 1:
        descending = np.sort(shares)[::-1]
        shares[shares < descending[np.argmax(descending.cumsum() >= settings["top_p"])]] = 0
    shares[shares < settings["min_p"] * shares.max()] = 0
    kept: Array = shares / shares.sum()
    return kept


def draw(probabilities: Array, uniform: float) -> int:
    """Return the first token, in order of id, at which the running sum passes `uniform`."""
    if not probabilities.any():
        return NOT_FINITE
    passed = int(np.searchsorted(probabilities.cumsum(), uniform, side="right"))
    return min(passed, int(np.flatnonzero(probabilities)[-1]))
