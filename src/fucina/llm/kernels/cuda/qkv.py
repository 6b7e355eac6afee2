"""Lowers the projection of queries, keys and values: one product, and at times `store_heads`."""

from dataclasses import replace
from functools import cache

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, updates, writes
from fucina.device.buffer import ceil_div
from fucina.llm.kernels.cuda.context import Context, kernel
from fucina.llm.kernels.cuda.products import Job, lower_product
from fucina.llm.kernels.gpu import PAGE_TABLE, POOL, store_heads_terms
from fucina.llm.kernels.operations import ProjectQkv
from fucina.llm.kernels.terms import BATCH

_WARPS = 8


@cache
def _store_heads_contract(tolerance: Tolerance) -> Contract:
    """The results are as close as the product that they come from."""
    operands = (
        *BATCH,
        PAGE_TABLE,
        reads("projected", np.float32, ("capacity", "HEADS * HEAD_SIZE"), 8),
        reads("query_weight", np.float32, ("HEAD_SIZE",), alignment=8, when="HEADS_NORMED"),
        reads("key_weight", np.float32, ("HEAD_SIZE",), alignment=8, when="HEADS_NORMED"),
        reads("turns", np.float32, ("capacity", "HEAD_SIZE"), alignment=8, when="TURNED"),
        writes(
            "queries", np.float32, ("capacity", "QUERY_HEADS * HEAD_SIZE"), 8, tolerance=tolerance
        ),
        updates("pool", *POOL, tolerance=replace(tolerance, relative=2**-11)),
    )
    return Contract("store_heads", operands, {"layer": int, "epsilon": float})


def lower_qkv(context: Context, op: ProjectQkv) -> list[Launch]:
    job = Job.of_projection(op, context.workspace)
    launches = lower_product(context, job)
    if job.paged:
        return launches

    capacity, width = job.product.out.shape
    constants, arguments = store_heads_terms(op, job.product.out)
    contract = _store_heads_contract(launches[-1].kernel.contract["out"].tolerance)
    grid = Grid((capacity, ceil_div(width // op.kv.heads.size, _WARPS)), 32 * _WARPS)
    store = kernel(contract, THREADS=grid.threads, **constants).bind(grid, **arguments)
    return [*launches, store]
