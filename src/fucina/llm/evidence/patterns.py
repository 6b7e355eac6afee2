"""Operations without contents: how to write one down, and how to say what it is."""

from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from fucina.device import Buffer
from fucina.device.buffer import unbacked
from fucina.llm.compiler.graph import Heads
from fucina.llm.formats import Format
from fucina.llm.kernels import operations as ops


def blank(*shape: int, dtype: DTypeLike = np.float32) -> Buffer:
    return unbacked(shape, dtype)


ANY = blank()
"""Stands for a buffer of which only the presence counts."""
BATCH = ops.Batch(ANY, ANY, ANY, ANY, ANY)


def weights(weight_format: Format, rows: int, columns: int, experts: int = 0) -> ops.Weights:
    return ops.Weights(ANY, weight_format, rows, columns, experts)


def affine(weight_format: Format, rows: int, columns: int, biased: bool = False) -> ops.Affine:
    return ops.Affine(weights(weight_format, rows, columns), blank(rows) if biased else None)


def norm(width: int, kind: Literal["rms", "layer"] = "rms") -> ops.Normalisation:
    return ops.Normalisation(kind, 0.0, blank(width))


def kv(heads: Heads, dtype: DTypeLike = np.float16) -> ops.KvLayer:
    return ops.KvLayer(blank(dtype=dtype), 0, heads)


_NAMES = {
    ops.ProjectQkv: "projection",
    ops.Attend: "attention",
    ops.DeltaRule: "delta rule",
    ops.MixExperts: "experts",
}
# What every operation of a kind has, or what tells only its layer.
_UNSAID = {"batch", "count", "x", "out", "queries", "states", "first", "steps", "strengths"}
_UNSAID |= {"filters", "step_biases", "rates", "settings", "adjustments", "masks", "tokens"}
_UNSAID |= {"pattern", "free", "seed"}


def describe(op: ops.Operation) -> str:
    """Operations with one description are the same to a kernel, but for their contents."""
    parts = [f"{op.out.shape[1]} wide"] if isinstance(op, ops.Blend | ops.Turns) else []
    for name, value in vars(op).items():
        plain = value in (0, None) or (value == 1 and name.endswith(("scale", "magnitude")))
        if name not in _UNSAID and not plain:
            parts.append(_field(name.replace("_", " "), value))
    kind = _NAMES.get(type(op), type(op).__name__.lower())
    return f"{kind} ({', '.join(parts)})" if parts else kind


def _field(name: str, value: object) -> str:
    match value:
        case ops.Affine():
            return _field(name, value.weights) + " with bias" * (value.bias is not None)
        case ops.Weights():
            shape = "×".join(str(n) for n in (value.experts, value.rows, value.columns) if n)
            return f"{name} {value.format} {shape}".removeprefix("affine ")
        case ops.Normalisation():
            return f"{value.kind} {name} of {value.weight.shape[0]}"
        case ops.KvLayer(heads=heads):
            stored = "q8_0" if value.quantised else f"f{8 * value.pool.dtype.itemsize}"
            return f"{heads.query} on {heads.kv} heads of {heads.size}, {stored}"
        case Buffer() if name in ("frequencies", "logits", "gate"):
            return f"{value.shape[-1]} {name}"
        case bool() | Buffer() | tuple() | ops.ExpertBiases():
            return name
        case float():
            return f"{name} {value:.4g}"
        case str():
            return value
        case int():
            return f"{name} {value}"
    return f"{name} {'/'.join(map(str, vars(value).values()))}"
