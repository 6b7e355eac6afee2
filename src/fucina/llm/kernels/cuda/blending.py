"""Lowers the norms, gates and sums that follow a product, which cannot be part of it."""

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, writes
from fucina.device.buffer import ceil_div, round_up
from fucina.llm.kernels.cuda.context import kernel
from fucina.llm.kernels.operations import Blend
from fucina.llm.kernels.terms import COUNT, blend_arguments

_ROWS = np.float32, ("capacity", "WIDTH")
_BLEND = Contract(
    "blend",
    (
        COUNT,
        reads("x", *_ROWS),
        reads("norm_weight", np.float32, ("RUN",), when="NORMED"),
        reads("gate", np.float32, ("capacity", "GATE_WIDTH"), when="GATE_WIDTH"),
        reads("residual", *_ROWS, when="RESIDUAL"),
        reads("factor", np.float32, (1,), when="FACTORED"),
        writes("out", *_ROWS, tolerance=Tolerance(of_peak=2e-6)),
    ),
    {"epsilon": float, "scale": float, "gate_first": int},
)
_RUN_WITHOUT_NORM = 1024


def lower_blend(op: Blend) -> Launch:
    capacity, width = op.out.shape
    run = op.norm.weight.shape[0] if op.norm else min(width, _RUN_WITHOUT_NORM)
    threads = min(round_up(ceil_div(run, 4), 32), 1024)
    return kernel(
        _BLEND,
        THREADS=threads,
        WIDTH=width,
        RUN=run,
        NORMED=op.norm is not None,
        GATE_WIDTH=op.gate.shape[1] if op.gate else 0,
        RESIDUAL=op.residual is not None,
        FACTORED=op.factor is not None,
    ).bind(Grid((capacity, ceil_div(width, run)), threads), **blend_arguments(op))
