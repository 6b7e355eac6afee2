"""Lowers the projection of queries, keys and values: one product, and at times `store_heads`."""

from dataclasses import replace
from functools import cache

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, updates, writes
from fucina.device.buffer import ceil_div
from fucina.llm.kernels.cuda.attention import BATCH
from fucina.llm.kernels.cuda.context import Context, kernel
from fucina.llm.kernels.cuda.products import Job, lower_product
from fucina.llm.kernels.gpu import PAGE_TABLE, POOL, paging_terms
from fucina.llm.kernels.operations import Product, ProjectQkv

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
    product = Product(op.batch.count, op.x, op.query, op.queries, op.norm)
    beside = (op.key, op.value) if op.key and op.value else ()
    if beside and not (op.head_norms or op.normed_values or op.kv.quantised):
        return lower_product(context, Job(product, beside, paged=op))

    capacity, heads = op.x.shape[0], op.kv.heads.query + len(beside) * op.kv.heads.kv
    projected = context.workspace((capacity, heads * op.kv.heads.size), np.float32)
    launches = lower_product(context, Job(replace(product, out=projected), beside))
    constants, arguments = paging_terms(op.batch, op.kv)
    query_norm, key_norm = op.head_norms or (None, None)
    store = kernel(
        _store_heads_contract(launches[-1].kernel.contract["out"].tolerance),
        THREADS=32 * _WARPS,
        HEADS=heads,
        HEADS_NORMED=op.head_norms is not None,
        VALUES_NORMED=op.normed_values,
        TURNED=op.turns is not None,
        **constants,
    ).bind(
        Grid((capacity, ceil_div(heads, _WARPS)), 32 * _WARPS),
        **arguments,
        projected=projected,
        query_weight=query_norm.weight if query_norm else None,
        key_weight=key_norm.weight if key_norm else None,
        epsilon=query_norm.epsilon if query_norm else 0.0,
        turns=op.turns,
        queries=op.queries,
    )
    return [*launches, store]
