"""Lowers the projection of queries, keys and values: one product, and at times `store_heads`."""

from dataclasses import replace

import numpy as np

from fucina.device import Contract, Grid, Launch, reads, updates, writes
from fucina.llm.kernels.gpu import PAGE_TABLE, POOL
from fucina.llm.kernels.operations import Product, ProjectQkv
from fucina.llm.kernels.webgpu.context import (
    COUNT,
    POSITIONS,
    SEQUENCES,
    Context,
    kernel,
    power_of_two,
)
from fucina.llm.kernels.webgpu.pages import paging_terms
from fucina.llm.kernels.webgpu.products import FLOAT_SUMS, POOLED_SUMS, Job, lower_product

_QUERIES = np.float32, ("capacity", "QUERY_HEADS * HEAD_SIZE"), 16
_STORE_HEADS = Contract(
    "store_heads",
    (
        COUNT,
        POSITIONS,
        SEQUENCES,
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
    product = Product(op.batch.count, op.x, op.query, op.queries, op.norm)
    beside = (op.key, op.value) if op.key and op.value else ()
    if beside and not (op.head_norms or op.kv.quantised):
        return lower_product(context, Job(product, beside, paged=op))

    capacity, heads = op.x.shape[0], op.kv.heads.query + len(beside) * op.kv.heads.kv
    projected = context.workspace((capacity, heads * op.kv.heads.size), np.float32)
    launches = lower_product(context, Job(replace(product, out=projected), beside))
    constants, arguments = paging_terms(op.batch, op.kv)
    query_norm, key_norm = op.head_norms or (None, None)
    store = kernel(
        _STORE_HEADS,
        HEADS=heads,
        HEADS_NORMED=op.head_norms is not None,
        VALUES_NORMED=op.normed_values,
        TURNED=op.turns is not None,
        **constants,
    ).bind(
        Grid((capacity, heads), power_of_two(max(op.kv.heads.size // 4, 32))),
        **arguments,
        projected=projected,
        query_weight=query_norm.weight if query_norm else None,
        key_weight=key_norm.weight if key_norm else None,
        epsilon=query_norm.epsilon if query_norm else 0.0,
        turns=op.turns,
        queries=op.queries,
    )
    return [*launches, store]
