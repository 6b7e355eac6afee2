"""Lowers the operations at the two ends of a step, and the making of random weights."""

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, scratch, updates, writes
from fucina.device.buffer import ceil_div, round_up
from fucina.llm.kernels.operations import ADJUSTMENT, SAMPLING, Lookup, Randomise, Sample, Turns
from fucina.llm.kernels.terms import COUNT, POSITIONS, RANDOMISE_OPERANDS, sample_arguments
from fucina.llm.kernels.webgpu.context import Context, kernel
from fucina.llm.kernels.webgpu.matrices import MATRICES, WINDOW_SCALARS, matrix_terms, windows

_THREADS = 256
_WORDS_OF_A_THREAD = 64
_LISTS = "capacity", f"round_up(VOCABULARY, {8 * _THREADS})"

_LOOKUP = Contract(
    "lookup",
    (
        COUNT,
        POSITIONS,
        reads("tokens", np.int32, ("capacity",)),
        *MATRICES,
        updates("out", np.float32, ("capacity", "COLUMNS"), tolerance=Tolerance(of_peak=2e-7)),
    ),
    {**WINDOW_SCALARS, "scale": float},
)
_TURNS = Contract(
    "turns",
    (
        COUNT,
        POSITIONS,
        reads("frequencies", np.float64, ("pairs",)),
        writes("out", np.float32, ("capacity", "size"), tolerance=Tolerance(of_peak=3e-7)),
    ),
    {"magnitude": float},
)
_SAMPLE = Contract(
    "sample",
    (
        COUNT,
        reads("logits", np.float32, ("capacity", "VOCABULARY")),
        reads("settings", SAMPLING, ("capacity",), SAMPLING.itemsize),
        reads("adjustments", ADJUSTMENT, ("most_adjustments",)),
        reads("masks", np.uint32, ("capacity", "ceil_div(VOCABULARY, 32)")),
        scratch("adjusted", np.float32, ("capacity", "VOCABULARY")),
        scratch("listed_tokens", np.int32, _LISTS),
        scratch("listed_scores", np.float32, _LISTS),
        writes("tokens", np.int32, ("capacity",)),
    ),
)
_RANDOMISE = Contract("randomise", RANDOMISE_OPERANDS, {"seed": int, "piece": int})


def lower_lookup(context: Context, op: Lookup) -> list[Launch]:
    launches = []
    for window in windows(context, [op.table]):
        tables = [op.table, *filter(None, [op.position_table])]
        constants, arguments = matrix_terms(context, tables, window)
        if op.position_table:  # A token of any window may be at any position.
            arguments["weights1"] = op.position_table.data
        launch = kernel(_LOOKUP, **constants).bind(
            Grid(op.out.shape[:1], _THREADS),
            **arguments,
            count=op.batch.count,
            positions=op.batch.positions,
            tokens=op.batch.tokens,
            out=op.out,
            scale=op.scale,
        )
        launches.append(launch)
    return launches


def lower_turns(op: Turns) -> Launch:
    return kernel(_TURNS).bind(
        Grid(op.out.shape[:1], 64),
        count=op.batch.count,
        positions=op.batch.positions,
        frequencies=op.frequencies,
        out=op.out,
        magnitude=op.magnitude,
    )


def lower_sample(context: Context, op: Sample) -> Launch:
    capacity, vocabulary = op.logits.shape
    lists = capacity, round_up(vocabulary, 8 * _THREADS)
    return kernel(_SAMPLE, VOCABULARY=vocabulary).bind(
        Grid((capacity,), _THREADS),
        **sample_arguments(op),
        adjusted=context.workspace((capacity, vocabulary), np.float32),
        listed_tokens=context.workspace(lists, np.int32),
        listed_scores=context.workspace(lists, np.float32),
    )


def lower_randomise(context: Context, op: Randomise) -> list[Launch]:
    """Each launch has as many whole patterns as the device binds."""
    most = max(context.gpu.largest_operand // op.pattern.nbytes, 1) * op.pattern.shape[0]
    pieces = (op.out[first : first + most] for first in range(0, op.out.shape[0], most))
    return [
        kernel(_RANDOMISE).bind(
            Grid((ceil_div(out.shape[0], _THREADS * _WORDS_OF_A_THREAD),), _THREADS),
            pattern=op.pattern,
            free=op.free,
            out=out,
            seed=op.seed,
            piece=piece,
        )
        for piece, out in enumerate(pieces)
    ]
