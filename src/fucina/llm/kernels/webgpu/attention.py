"""Lowers attention. In a small step, several workgroups share a token's pages."""

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, scratch, writes
from fucina.device.buffer import ceil_div
from fucina.llm.kernels.gpu import PAGE_TABLE, POOL, paging_terms
from fucina.llm.kernels.operations import PAGE, Attend
from fucina.llm.kernels.terms import COUNT, POSITIONS, SEQUENCES, Constants
from fucina.llm.kernels.webgpu.context import Context, kernel, pool_constants, power_of_two

_THREADS = 4 * PAGE
_TEAM = 4
"""So many query heads share the loads of their keys and values."""
_MOST_SPLITS = 32
_MOST_SPLIT_TOKENS = 8
_NO_WINDOW = 2**31 - 1

_HEADS = np.float32, ("capacity", "QUERY_HEADS * HEAD_SIZE")
_PARTIALS = np.float32, ("parts", f"{_TEAM} * (HEAD_SIZE + 2)"), 16
_BOTH = (
    COUNT,
    POSITIONS,
    reads("sinks", np.float32, ("QUERY_HEADS",), when="SINKS"),
    writes("out", *_HEADS, tolerance=Tolerance(of_peak=5e-5)),
)
_ATTEND = Contract(
    "attend",
    (
        *_BOTH,
        SEQUENCES,
        PAGE_TABLE,
        reads("pool", *POOL),
        reads("queries", *_HEADS),
        scratch("partials", *_PARTIALS, when="SPLITS > 1"),
    ),
    {"window": int, "layer": int, "scale": float},
)
_MERGE = Contract("merge_attention", (*_BOTH, reads("partials", *_PARTIALS)), {"window": int})


def lower_attention(context: Context, op: Attend) -> list[Launch]:
    heads, capacity = op.kv.heads, op.out.shape[0]
    teams = heads.kv * ceil_div(heads.query // heads.kv, _TEAM)
    splits = 1
    if capacity <= _MOST_SPLIT_TOKENS and not context.deterministic:
        splits = min(_MOST_SPLITS // capacity, power_of_two(op.batch.page_table.shape[1]))
    shape = capacity * teams * splits, _TEAM * (heads.size + 2)
    partials = context.workspace(shape, np.float32) if splits > 1 else None

    paging_constants, paging = paging_terms(op.batch, op.kv)
    constants: Constants = {"SPLITS": splits, "SINKS": op.sinks is not None}
    constants |= paging_constants | pool_constants(op.kv)
    window = min(op.window or _NO_WINDOW, _NO_WINDOW)
    both = {"sinks": op.sinks, "out": op.out, "partials": partials}
    attend = kernel(_ATTEND, **constants).bind(
        Grid((capacity, teams, splits), _THREADS),
        **paging,
        **both,
        queries=op.queries,
        window=window,
        scale=op.scale,
    )
    if splits == 1:
        return [attend]
    merge = kernel(_MERGE, **constants).bind(
        Grid((capacity, teams), _THREADS),
        **both,
        count=op.batch.count,
        positions=op.batch.positions,
        window=window,
    )
    return [attend, merge]
