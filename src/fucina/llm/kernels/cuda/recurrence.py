"""Lowers the gated delta rule: what is apart for each token, and then the recurrence."""

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, updates, writes
from fucina.device.buffer import ceil_div
from fucina.errors import UnsupportedError
from fucina.llm.kernels.cuda.context import Context, kernel
from fucina.llm.kernels.operations import DeltaRule
from fucina.llm.kernels.terms import BATCH, delta_gate_arguments, delta_rule_terms

_THREADS, _WARPS, _ROWS = 128, 4, 16
_STAGED_TOKENS = 16
_MOST_CHUNKS_AT_ONCE = 16
_MOST_KEY_SIZE = 256
"""A row of the state must fit in the registers of eight lanes."""

_CHANNELS = np.float32, ("capacity", "CHANNELS")
_HEADS = np.float32, ("capacity", "VALUE_HEADS")
_GATES = np.float32, ("capacity", "2 * VALUE_HEADS"), 8
_STATES = np.float32, ("state_rows", "elements"), 16
_FLOATS = Tolerance(of_peak=2e-5)
_CONVOLVE = Contract(
    "convolve",
    (
        *BATCH,
        reads("x", *_CHANNELS),
        reads("states", *_STATES),
        reads("steps", *_HEADS),
        reads("strengths", *_HEADS),
        reads("filters", np.float32, ("TAPS", "CHANNELS")),
        reads("step_biases", np.float32, ("VALUE_HEADS",)),
        reads("rates", np.float32, ("VALUE_HEADS",)),
        writes("convolved", *_CHANNELS, tolerance=_FLOATS),
        writes("gates", *_GATES, tolerance=_FLOATS),
    ),
    {"first": int},
)
_DELTA_RULE = Contract(
    "delta_rule",
    (
        *BATCH,
        reads("x", *_CHANNELS),
        reads("convolved", *_CHANNELS),
        reads("gates", *_GATES),
        updates("states", *_STATES, tolerance=_FLOATS),
        writes("out", np.float32, ("capacity", "VALUE_HEADS * VALUE_SIZE"), tolerance=_FLOATS),
    ),
    {"first": int},
)


def lower_delta_rule(context: Context, op: DeltaRule) -> list[Launch]:
    heads, capacity = op.heads, op.x.shape[0]
    if heads.key_size > _MOST_KEY_SIZE or heads.key_size % 4:
        raise UnsupportedError(
            f"This model's gated delta rule has keys of {heads.key_size} elements, and the CUDA "
            f"backend takes multiples of 4 up to {_MOST_KEY_SIZE}. Use `--device cpu`."
        )
    sizes, both = delta_rule_terms(op, context.workspace(op.x.shape, np.float32))
    both["gates"] = context.workspace((capacity, 2 * heads.values), np.float32)
    convolve = kernel(_CONVOLVE, THREADS=_THREADS, **sizes).bind(
        Grid((capacity, ceil_div(2 * heads.keys + heads.values, _WARPS)), _THREADS),
        **both,
        **delta_gate_arguments(op),
        filters=op.filters,
    )
    blocks = ceil_div(heads.value_size, _ROWS), heads.values, min(capacity, _MOST_CHUNKS_AT_ONCE)
    recur = kernel(_DELTA_RULE, THREADS=_THREADS, **sizes, TOKENS=_STAGED_TOKENS).bind(
        Grid(blocks, _THREADS), **both, out=op.out
    )
    return [convolve, recur]
