"""Lowers attention: token by token in a small step, and by runs of tokens in a large one."""

from dataclasses import dataclass

import numpy as np

from fucina.device import Buffer, Contract, Grid, Launch, Tolerance, reads, scratch, updates, writes
from fucina.device.buffer import ceil_div, round_up
from fucina.device.contract import Operand
from fucina.llm.kernels.cuda.context import ARRIVAL_COUNTERS, Context, extended, kernel
from fucina.llm.kernels.gpu import PAGE_TABLE, POOL, paging_terms
from fucina.llm.kernels.operations import PAGE, Attend
from fucina.llm.kernels.terms import BATCH, Constants

_MOST_SINGLE_TOKENS = 64
"""A step up to this size is taken to be mostly decoding."""
_MOST_RUN_HEADS = 64
"""The rows of the smallest block of `attend_runs`, which must hold one token's group of heads."""
_MOST_WHOLE_SIZE = 256
"""The registers hold no larger head. One of up to twice the size is taken in two parts."""

_SINKS = reads("sinks", np.float32, ("QUERY_HEADS",))
_HALF_PRODUCTS = Tolerance(of_peak=2e-3)


def _contract(name: str, tolerance: Tolerance, *others: Operand) -> Contract:
    heads = ("capacity", "QUERY_HEADS * HEAD_SIZE")
    operands = (
        *BATCH,
        PAGE_TABLE,
        reads("pool", *POOL),
        reads("queries", np.float32, heads, alignment=16),
        writes("out", np.float32, heads, alignment=16, tolerance=tolerance),
    )
    return Contract(name, (*operands, *others), {"layer": int, "window": int, "scale": float})


_ATTEND_PLAIN = _contract("attend_plain", Tolerance(of_peak=5e-5))
_ATTEND_TOKENS = _contract(
    "attend_tokens",
    _HALF_PRODUCTS,
    scratch("partials", np.float32, ("split_heads", "HEAD_SIZE + 4"), alignment=16),
    updates("arrivals", np.uint32, (ARRIVAL_COUNTERS,)),
)
_ATTEND_RUNS = _contract(
    "attend_runs",
    _HALF_PRODUCTS,
    reads("runs", np.int32, (1,)),
    reads("starts", np.int32, ("capacity + 1",)),
)
_FIND_RUNS = Contract(
    "find_runs",
    (*BATCH, writes("runs", np.int32, (1,)), writes("starts", np.int32, ("capacity + 1",))),
)


def lower_attention(context: Context, op: Attend) -> list[Launch]:
    heads, capacity = op.kv.heads, op.out.shape[0]
    if (
        op.kv.pool.dtype == np.float32
        or heads.size % 8
        or heads.size > 2 * _MOST_WHOLE_SIZE
        or op.scale <= 0
    ):
        return [_bind(_ATTEND_PLAIN, op, Grid((capacity, heads.query), 256), {})]
    if (
        context.deterministic
        or capacity <= _MOST_SINGLE_TOKENS
        or _RunBlock(heads.size).shared_bytes > context.gpu.shared_bytes
        or (heads.size > _MOST_WHOLE_SIZE and heads.size % 16)
        or heads.query > _MOST_RUN_HEADS * heads.kv
    ):
        return [_by_tokens(context, op)]
    return _by_runs(context, op)


def _by_tokens(context: Context, op: Attend) -> Launch:
    heads, capacity = op.kv.heads, op.out.shape[0]
    block_heads = min(heads.query // heads.kv, 8)
    head_blocks = heads.kv * ceil_div(heads.query // heads.kv, block_heads)
    blocks = capacity * head_blocks
    warps, splits = 8, 1
    if not context.deterministic:
        # One block a multiprocessor keeps enough loads in flight, and leaves the fewest to merge.
        warps = 8 if blocks <= context.gpu.multiprocessors else 4
        splits = max(context.gpu.multiprocessors // blocks, 1)
    if heads.size > _MOST_WHOLE_SIZE:
        warps = 4  # The sums of eight would not fit the shared memory of every GPU.
    partial_bytes = (heads.size + 4) * 4
    return _bind(
        _ATTEND_TOKENS,
        op,
        Grid((splits, head_blocks, capacity), 32 * warps, warps * block_heads * partial_bytes),
        {},
        partials=context.workspace(
            (blocks * splits * block_heads if splits > 1 else 1, heads.size + 4), np.float32
        ),
        arrivals=context.arrivals,
    )


@dataclass(frozen=True)
class _RunBlock:
    head_size: int
    warps: int = 4

    @property
    def parts(self) -> int:
        return ceil_div(self.head_size, _MOST_WHOLE_SIZE)

    @property
    def row_tiles(self) -> int:
        """As many sums as the registers hold."""
        return 2 if self.head_size <= 128 else 1

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.warps

    @property
    def shared_bytes(self) -> int:
        """The queries, and two pages each of keys and of values."""
        key, value = (2 * round_up(self.head_size // n, 16) + 16 for n in (1, self.parts))
        return (self.rows + 2 * PAGE) * key + 2 * PAGE * value


def _by_runs(context: Context, op: Attend) -> list[Launch]:
    batch, heads, capacity = op.batch, op.kv.heads, op.out.shape[0]
    block = _RunBlock(heads.size)

    # A sequence's tokens may begin and end with a run that is not full.
    run_tokens = block.rows // (heads.query // heads.kv)
    most_runs = min(capacity // run_tokens + 2 * batch.page_table.shape[0], capacity)
    runs = context.workspace((1,), np.int32)
    starts = context.workspace((capacity + 1,), np.int32)
    find = kernel(_FIND_RUNS, THREADS=512, RUN_TOKENS=run_tokens).bind(
        Grid((1,), 512),
        count=batch.count,
        positions=batch.positions,
        sequences=batch.sequences,
        runs=runs,
        starts=starts,
    )
    blocks = (heads.kv, most_runs, block.parts)
    grid = Grid(blocks, 32 * block.warps, block.shared_bytes)
    constants: Constants = {
        "ROW_TILES": block.row_tiles,
        "VALUE_SIZE": heads.size // block.parts,
    }
    return [find, _bind(_ATTEND_RUNS, op, grid, constants, runs=runs, starts=starts)]


def _bind(
    contract: Contract, op: Attend, grid: Grid, constants: Constants, **others: Buffer
) -> Launch:
    paging_constants, arguments = paging_terms(op.batch, op.kv)
    sinks = op.sinks is not None
    return kernel(
        extended(contract, _SINKS, sinks),
        THREADS=grid.threads,
        SINKS=sinks,
        **paging_constants,
        **constants,
    ).bind(
        grid,
        **arguments,
        queries=op.queries,
        out=op.out,
        window=min(op.window, 2**31 - 1),
        scale=op.scale,
        sinks=op.sinks,
        **others,
    )
