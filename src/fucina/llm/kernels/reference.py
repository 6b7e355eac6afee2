"""What each operation computes, in plain float64 NumPy. Nothing here is shared with a kernel."""

import numpy as np

from fucina.device.buffer import Array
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
    inner = x / 2 if function == "silu" else np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    activated: Array = x * (1 + np.tanh(inner)) / 2
    return activated


def turns(positions: Array, frequencies: Array) -> Array:
    """Return `[tokens, size]`: the cosine and sine of each angle, side by side."""
    units: Array = np.exp(1j * np.outer(positions, frequencies))
    return units.view(np.float64)


def rotate(x: Array, token_turns: Array) -> Array:
    """Turn each pair of neighbours in `[tokens, heads, size]`."""
    pairs = x.astype(np.float64).view(np.complex128)
    turned: Array = pairs * token_turns.astype(np.float64).view(np.complex128)[:, None]
    return turned.view(np.float64)


def attend(query: Array, keys: Array, values: Array, scale: float) -> Array:
    """Attend from one token's `[heads, size]` over `[positions, kv heads, size]`."""
    group = len(query) // keys.shape[1]
    keys, values = (np.repeat(part.astype(np.float64), group, axis=1) for part in (keys, values))
    shares = softmax(scale * np.einsum("hd,phd->hp", query.astype(np.float64), keys))
    mixed: Array = np.einsum("hp,phd->hd", shares, values)
    return mixed


def softmax(scores: Array) -> Array:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Array = weights / weights.sum(axis=-1, keepdims=True)
    return shares


def mix_experts(
    h: Array, router: Array, networks: tuple[Array, Array, Array], used: int, function: str
) -> Array:
    """`networks` holds the gate, up and down matrices, each with the experts outermost."""
    gate, up, down = networks
    mixed = np.zeros_like(h)
    for token, row in enumerate(h):
        scores = router @ row
        chosen = np.argsort(-scores, kind="stable")[:used]
        for expert, share in zip(chosen, softmax(scores[chosen]), strict=True):
            hidden = activate(gate[expert] @ row, function) * (up[expert] @ row)
            mixed[token] += share * (down[expert] @ hidden)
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
