"""Lowers the gated delta rule: what is apart for each token, and then the recurrence."""

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, updates, writes
from fucina.device.buffer import ceil_div
from fucina.errors import UnsupportedError
from fucina.llm.kernels.operations import DeltaRule
from fucina.llm.kernels.terms import BATCH, delta_gate_arguments, delta_rule_terms
from fucina.llm.kernels.webgpu.context import Context, kernel

_THREADS = 64
_MOST_SIZE = 4 * _THREADS

_CHANNELS = np.float32, ("capacity", "CHANNELS"), 16
_HEADS = np.float32, ("capacity", "VALUE_HEADS")
_STATES = np.float32, ("state_rows", "elements"), 16
_FLOATS = Tolerance(of_peak=2e-5)
_BOTH = *BATCH, reads("x", *_CHANNELS)
_CONVOLVE = Contract(
    "convolve",
    (
        *_BOTH,
        reads("states", *_STATES),
        reads("filters", np.float32, ("TAPS", "CHANNELS"), 16),
        writes("convolved", *_CHANNELS, tolerance=_FLOATS),
    ),
    {"first": int},
)
_DELTA_RULE = Contract(
    "delta_rule",
    (
        *_BOTH,
        reads("convolved", *_CHANNELS),
        reads("steps", *_HEADS),
        reads("strengths", *_HEADS),
        reads("step_biases", np.float32, ("VALUE_HEADS",)),
        reads("rates", np.float32, ("VALUE_HEADS",)),
        updates("states", *_STATES, tolerance=_FLOATS),
        writes("out", np.float32, ("capacity", "VALUE_HEADS * VALUE_SIZE"), tolerance=_FLOATS),
    ),
    {"first": int},
)


def lower_delta_rule(context: Context, op: DeltaRule) -> list[Launch]:
    heads, capacity = op.heads, op.x.shape[0]
    if max(heads.key_size, heads.value_size) > _MOST_SIZE:
        raise UnsupportedError(
            f"This model's gated delta rule has keys of {heads.key_size} and values of "
            f"{heads.value_size} elements, and the WebGPU backend takes up to {_MOST_SIZE}. "
            "Use `--device cpu`."
        )
    sizes, both = delta_rule_terms(op, context.workspace(op.x.shape, np.float32))
    convolve = kernel(_CONVOLVE, **sizes).bind(
        Grid((capacity, 2 * heads.keys + heads.values), _THREADS), **both, filters=op.filters
    )
    recur = kernel(_DELTA_RULE, **sizes).bind(
        Grid((capacity, ceil_div(heads.values * heads.value_size, _THREADS)), _THREADS),
        **both,
        **delta_gate_arguments(op),
        out=op.out,
    )
    return [convolve, recur]
