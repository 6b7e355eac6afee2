"""Lowers the projection of queries, keys and values: one product, and at times `store_heads`."""

import numpy as np

from fucina.device import Contract, Grid, Launch, reads, updates, writes
from fucina.llm.kernels.gpu import PAGE_TABLE, POOL, store_heads_terms
from fucina.llm.kernels.operations import ProjectQkv
from fucina.llm.kernels.terms import BATCH
from fucina.llm.kernels.webgpu.context import Context, kernel, pool_constants, power_of_two
from fucina.llm.kernels.webgpu.products import FLOAT_SUMS, POOLED_SUMS, Job, lower_product

_QUERIES = np.float32, ("capacity", "QUERY_HEADS * HEAD_SIZE"), 16
_STORE_HEADS = Contract(
    "store_heads",
    (
        *BATCH,
        PAGE_TABLE,
        reads("projected", np.float32, ("capacity", "HEADS * HEAD_SIZE"), 16),
        reads("query_weight", np.float32, ("HEAD_SIZE",), 16, when="HEADS_NORMED"),
        reads("key_weight", np.float32, ("HEAD_SIZE",), 16, when="HEADS_NORMED"),
        reads("turns", np.float32, ("capacity", "HEAD_SIZE"), 16, when="TURNED"),
        writes("queries", *_QUERIES, tolerance=FLOAT_SUMS),
        updates("pool", *POOL, tolerance=POOLED_SUMS),
    ),
    {"layer": int, "epsilon": float},
)


def lower_qkv(context: Context, op: ProjectQkv) -> list[Launch]:
    job = Job.of_projection(op, context.workspace)
    launches = lower_product(context, job)
    if job.paged:
        return launches

    (capacity, width), size = job.product.out.shape, op.kv.heads.size
    constants, arguments = store_heads_terms(op, job.product.out)
    grid = Grid((capacity, width // size), power_of_two(max(size // 4, 32)))
    store = kernel(_STORE_HEADS, **constants, **pool_constants(op.kv)).bind(grid, **arguments)
    return [*launches, store]
