"""Lowers the operations at the two ends of a step, and the making of random weights."""

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, scratch, writes
from fucina.device.buffer import ceil_div
from fucina.llm.kernels.cuda import layout
from fucina.llm.kernels.cuda.context import Context, kernel
from fucina.llm.kernels.operations import ADJUSTMENT, SAMPLING, Lookup, Randomise, Sample, Turns
from fucina.llm.kernels.terms import COUNT, POSITIONS, RANDOMISE_OPERANDS, sample_arguments

_LOOKUP = Contract(
    "lookup",
    (
        COUNT,
        POSITIONS,
        reads("tokens", np.int32, ("capacity",)),
        reads("table", np.uint8, ("BYTES",), alignment=16),
        reads("position_table", np.uint8, ("POSITION_BYTES",), alignment=16, when="POSITIONED"),
        writes("out", np.float32, ("capacity", "COLUMNS"), 16, tolerance=Tolerance(of_peak=2e-7)),
    ),
    {"scale": float},
)
_TURNS = Contract(
    "turns",
    (
        COUNT,
        POSITIONS,
        reads("frequencies", np.float64, ("pairs",)),
        writes(
            "out",
            np.float32,
            ("capacity", "2 * (pairs + STILL)"),
            tolerance=Tolerance(of_peak=3e-7),
        ),
    ),
)
_SAMPLE = Contract(
    "sample",
    (
        COUNT,
        reads("logits", np.float32, ("capacity", "VOCABULARY"), alignment=16),
        reads("settings", SAMPLING, ("capacity",)),
        reads("adjustments", ADJUSTMENT, ("most_adjustments",)),
        reads("masks", np.uint32, ("capacity", "ceil_div(VOCABULARY, 32)")),
        scratch("adjusted", np.float32, ("blocks", "VOCABULARY"), alignment=16),
        writes("tokens", np.int32, ("capacity",)),
    ),
)
_RANDOMISE = Contract("randomise", RANDOMISE_OPERANDS, {"seed": int})


def lower_lookup(op: Lookup) -> Launch:
    table, places = op.table, op.position_table or op.table
    return kernel(
        _LOOKUP,
        THREADS=128,
        COLUMNS=table.columns,
        FORMAT=layout.format_type(table.format),
        BYTES=layout.packed_bytes(table.format, table.rows, table.columns),
        POSITIONED=op.position_table is not None,
        POSITION_FORMAT=layout.format_type(places.format),
        POSITION_BYTES=layout.packed_bytes(places.format, places.rows, places.columns),
        **layout.tables([table.format, places.format]),
    ).bind(
        Grid(op.out.shape[:1], 128),
        count=op.batch.count,
        positions=op.batch.positions,
        tokens=op.batch.tokens,
        table=table.data,
        position_table=op.position_table.data if op.position_table else None,
        out=op.out,
        scale=op.scale,
    )


def lower_turns(op: Turns) -> Launch:
    still = op.out.shape[1] // 2 - op.frequencies.shape[0]
    return kernel(_TURNS, THREADS=64, STILL=still, MAGNITUDE=float(op.magnitude)).bind(
        Grid(op.out.shape[:1], 64),
        count=op.batch.count,
        positions=op.batch.positions,
        frequencies=op.frequencies,
        out=op.out,
    )


def lower_sample(context: Context, op: Sample) -> Launch:
    capacity, vocabulary = op.logits.shape
    blocks = min(capacity, context.gpu.multiprocessors)
    threads = 1024 if vocabulary > 16384 else 256
    return kernel(_SAMPLE, THREADS=threads, VOCABULARY=vocabulary).bind(
        Grid((blocks,), threads),
        **sample_arguments(op),
        adjusted=context.workspace((blocks, vocabulary), np.float32),
    )


def lower_randomise(context: Context, op: Randomise) -> Launch:
    blocks = min(ceil_div(op.out.shape[0], 256), 8 * context.gpu.multiprocessors)
    return kernel(_RANDOMISE, THREADS=256).bind(
        Grid((blocks,), 256), pattern=op.pattern, free=op.free, out=op.out, seed=op.seed
    )
