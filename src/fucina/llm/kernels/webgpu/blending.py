"""Lowers the norms, gates and sums that follow a product, which cannot be part of it."""

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, writes
from fucina.device.buffer import ceil_div
from fucina.llm.kernels.operations import Blend
from fucina.llm.kernels.terms import COUNT, blend_arguments
from fucina.llm.kernels.webgpu.context import kernel

_THREADS = 256
_ROWS = np.float32, ("capacity", "width")
_BLEND = Contract(
    "blend",
    (
        COUNT,
        reads("x", *_ROWS),
        reads("norm_weight", np.float32, ("run",), when="NORMED"),
        reads("gate", np.float32, ("capacity", "gate_width"), when="GATED"),
        reads("residual", *_ROWS, when="RESIDUAL"),
        reads("factor", np.float32, (1,), when="FACTORED"),
        writes("out", *_ROWS, tolerance=Tolerance(of_peak=2e-6)),
    ),
    {"run": int, "epsilon": float, "scale": float, "gate_first": int},
)


def lower_blend(op: Blend) -> Launch:
    capacity, width = op.out.shape
    run = op.norm.weight.shape[0] if op.norm else _THREADS
    return kernel(
        _BLEND,
        NORMED=op.norm is not None,
        GATED=op.gate is not None,
        RESIDUAL=op.residual is not None,
        FACTORED=op.factor is not None,
    ).bind(Grid((capacity, ceil_div(width, run)), _THREADS), **blend_arguments(op), run=run)
