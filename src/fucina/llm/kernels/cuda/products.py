"""Lowers products: to `matvec` for one token, and to `to_halves` and `matmul` for more."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fucina.device import Buffer, Contract, Grid, Launch, Tolerance, reads, scratch, updates, writes
from fucina.device.buffer import ceil_div, round_up
from fucina.device.contract import Operand
from fucina.device.cuda import Gpu
from fucina.errors import UnsupportedError
from fucina.llm.formats import F32, Format
from fucina.llm.kernels.cuda import layout
from fucina.llm.kernels.cuda.context import ARRIVAL_COUNTERS, Context, extended, kernel
from fucina.llm.kernels.cuda.layout import STRIP_COLUMNS, TILE_ROWS
from fucina.llm.kernels.gpu import FusedProduct, input_terms
from fucina.llm.kernels.operations import PAGE
from fucina.llm.kernels.terms import COUNT, Arguments, Constants, Terms

_FLOAT_INPUTS = Tolerance(of_peak=1e-5)
_HALF_INPUTS = Tolerance(of_peak=2e-3)
_BYTE_INPUTS = Tolerance(of_peak=1.5e-2)

_STAGED_BYTES, _STAGED_FLOATS = 4 * 48, 4 * 144
"""The shared memory in which `matvec` keeps one strip's input, in each of its two forms."""
_STATIC_SHARED_BYTES = 20 << 10
"""More than either kernel declares."""
_MATVEC_TOKENS = 4
_LEAST_STRIPS_OF_A_SPLIT = 4

EXPERT_SCALES = reads("expert_scales", np.float32, ("EXPERTS",))
_INPUT = (
    reads("x", np.float32, ("x_rows", "COLUMNS"), alignment=16),
    reads("rows", np.int32, ("out_rows",), when="GATHERED"),
    reads("norm_weight", np.float32, ("COLUMNS",), alignment=16, when="NORMED"),
    reads("norm_bias", np.float32, ("COLUMNS",), alignment=16, when="CENTRED"),
)
_HALVES = np.float16, ("in_rows", f"round_up(COLUMNS, {STRIP_COLUMNS})"), 16
_TO_HALVES = Contract(
    "to_halves",
    (COUNT, *_INPUT, writes("halves", *_HALVES), writes("factors", np.float32, ("in_rows",))),
    {"epsilon": float},
)


def _matrices_and_outputs(tolerance: Tolerance) -> tuple[Operand, ...]:
    return (
        *(
            reads(f"weights{i}", np.uint8, (f"EXPERTS * BYTES{i}",), 16, when=f"ROWS{i}")
            for i in range(3)
        ),
        *(
            reads(f"bias{i}", np.float32, (f"EXPERTS * ROWS{i}",), when=f"BIASED{i}")
            for i in range(3)
        ),
        updates("out", np.float32, ("out_rows", "OUT_WIDTH"), alignment=8, tolerance=tolerance),
        reads("positions", np.int32, ("out_rows",), when="PAGED"),
        reads("sequences", np.int32, ("out_rows",), when="PAGED"),
        reads("page_table", np.int32, ("table_rows", "table_pages"), when="PAGED"),
        reads("turns", np.float32, ("out_rows", "HEAD_SIZE"), alignment=8, when="TURNED"),
        updates(
            "pool",
            "KV",
            ("pages", "layers", 2, "KV_HEADS", "PAGE * HEAD_SIZE"),
            alignment=8,
            when="PAGED",
            tolerance=replace(tolerance, relative=2**-11),
        ),
    )


@cache
def _matvec_contract(tolerance: Tolerance) -> Contract:
    scores = reads("scores", np.float32, ("tokens", "EXPERTS"), when="ROUTED")
    return Contract(
        "matvec",
        (COUNT, *_INPUT, scores, *_matrices_and_outputs(tolerance)),
        {"epsilon": float, "scale": float, "layer": int, "tiles": int},
    )


_MATMUL = Contract(
    "matmul",
    (
        COUNT,
        reads("halves", *_HALVES),
        reads("factors", np.float32, ("in_rows",)),
        reads("loads", np.int32, ("EXPERTS",), when="ROUTED"),
        reads("members", np.int32, ("EXPERTS", "most_members"), when="ROUTED"),
        scratch("partial_sums", np.float32, ("split_blocks", "THREADS * TOKENS"), alignment=16),
        updates("arrivals", np.uint32, (ARRIVAL_COUNTERS,)),
        *_matrices_and_outputs(_HALF_INPUTS),
    ),
    {"scale": float, "layer": int},
)


class Job(FusedProduct):
    """A product, with the sizes that decide its kernel and its grid."""

    @property
    def formats(self) -> list[Format]:
        return [affine.weights.format for affine in self.affines]

    @property
    def columns(self) -> int:
        return self.product.affine.weights.columns

    @property
    def experts(self) -> int:
        return self.product.affine.weights.experts

    @property
    def quantised(self) -> bool:
        return all(weight_format.quantised for weight_format in self.formats)

    @property
    def strips(self) -> int:
        return ceil_div(self.columns, STRIP_COLUMNS)

    @property
    def staged_bytes(self) -> int:
        """The shared memory in which `matvec` keeps one token's input."""
        as_bytes = any(weight_format.quantised for weight_format in self.formats)
        strip_bytes = as_bytes * _STAGED_BYTES + (not self.quantised) * _STAGED_FLOATS
        return self.strips * self.input_rows_per_token * strip_bytes

    def matvec_tokens(self, gpu: Gpu) -> int:
        """Return how many tokens a block of `matvec` has room for, which may be none."""
        return min((gpu.shared_bytes - _STATIC_SHARED_BYTES) // self.staged_bytes, _MATVEC_TOKENS)

    def matmul_blocks(self, warps: int) -> int:
        """A warp takes two tiles, or one and its gate."""
        return self.blocks(warps if self.product.gate else 2 * warps)

    def blocks(self, tiles: int) -> int:
        """Return how many blocks cover the rows, if each takes so many tiles of one matrix."""
        side_by_side = self.product.affine, *self.beside
        return sum(ceil_div(affine.weights.rows, tiles * TILE_ROWS) for affine in side_by_side)


def lower_product(context: Context, job: Job) -> list[Launch]:
    alone = job.out_rows == 1 and not context.deterministic
    # `matmul` would round F32.
    if F32 in job.formats or (alone and job.matvec_tokens(context.gpu)):
        return [matvec(context, job)]
    return matmul(context, job)


def matvec(
    context: Context, job: Job, scores: Buffer | None = None, expert_scales: Buffer | None = None
) -> Launch:
    """With experts, the launch chooses them by the router's `scores`."""
    gpu, product = context.gpu, job.product
    stages_bytes = any(weight_format.quantised for weight_format in job.formats)
    stages_floats = not job.quantised
    most_tokens = job.matvec_tokens(gpu)
    if not most_tokens:
        raise UnsupportedError(
            f"Rows of {job.columns * job.input_rows_per_token:,} {job.formats[0]} weights are too "
            f"long for the shared memory of {gpu.name}. Use another format, or `--device cpu`."
        )
    tokens = 1 if job.experts else min(job.out_rows, most_tokens)
    token_blocks = ceil_div(job.out_rows, tokens)

    # Sixteen warps fill a multiprocessor. As one block they stage the input only once, which pays
    # where each has two strips of a tile. Wide strips need twice the registers, so half the warps.
    wide = F32 in job.formats or (stages_floats and product.gate is not None)
    long = job.strips * job.input_rows_per_token >= 32
    threads = 512 if long and not wide and context.choices["matvec_threads"] == "auto" else 256
    blocks = 512 // threads * gpu.multiprocessors
    tiles = min(ceil_div(job.blocks(1) * token_blocks, blocks), job.blocks(1))

    constants, arguments = _matrix_and_output_terms(job)
    input_constants, inputs = input_terms(product)
    contract = _matvec_contract(_BYTE_INPUTS if stages_bytes else _FLOAT_INPUTS)
    return kernel(
        extended(contract, EXPERT_SCALES, expert_scales is not None),
        **constants | input_constants,
        THREADS=threads,
        RESIDENT_BLOCKS=1 if wide else 512 // threads,
        TOKENS=tokens,
        ALONE=token_blocks == (job.used if product.gate else 1),
        STAGES_BYTES=stages_bytes,
        STAGES_FLOATS=stages_floats,
        SCALED_EXPERTS=expert_scales is not None,
    ).bind(
        Grid((job.blocks(tiles), token_blocks), threads, tokens * job.staged_bytes),
        **arguments | inputs,
        scores=scores,
        expert_scales=expert_scales,
        tiles=tiles,
    )


def matmul(
    context: Context, job: Job, loads: Buffer | None = None, members: Buffer | None = None
) -> list[Launch]:
    """With experts, each has `loads[expert]` assignments, listed in `members[expert]`."""
    block = _matmul_block(context.gpu, job, int(context.choices["product_tile"]))
    # Each expert may end in a block that is not full.
    token_blocks = min(ceil_div(job.out_rows, block.tokens) + job.experts, job.out_rows)
    row_blocks = job.matmul_blocks(block.warps)
    splits = _column_splits(context, job, token_blocks * row_blocks / block.resident)
    threads, split_blocks = 32 * block.warps, token_blocks * row_blocks * splits
    partial_sums = (split_blocks if splits > 1 else 1, threads * block.tokens)

    preparation = _to_halves(context, job)
    constants, arguments = _matrix_and_output_terms(job)
    launch = kernel(
        _MATMUL,
        **constants,
        THREADS=threads,
        RESIDENT_BLOCKS=block.resident,
        TOKENS=block.tokens,
        WARPGROUPS=block.warpgroups,
        STAGES=block.stages,
    ).bind(
        Grid((token_blocks, row_blocks, splits), threads, block.shared_bytes),
        **arguments,
        halves=preparation.buffers["halves"],
        factors=preparation.buffers["factors"],
        loads=loads,
        members=members,
        partial_sums=context.workspace(partial_sums, np.float32),
        arrivals=context.arrivals,
    )
    return [preparation, launch]


@dataclass(frozen=True)
class _MatmulBlock:
    tokens: int
    warps: int
    resident: int
    """How many fit in a multiprocessor's registers."""
    warpgroups: bool = False

    @property
    def stages(self) -> int:
        """One in use and two on their way; a warpgroup may also still read the one before."""
        return 3 + self.warpgroups

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.tokens * STRIP_COLUMNS * 2


def _matmul_block(gpu: Gpu, job: Job, most_tokens: int) -> _MatmulBlock:
    """Few tokens are bound by memory, and want many small blocks; many want the largest."""
    tokens = max(1 << (ceil_div(job.out_rows, job.experts or 1) - 1).bit_length(), 8)
    tokens = min(tokens, most_tokens)
    if tokens < 64:
        return _MatmulBlock(tokens, 4, resident=(4 if tokens < 32 else 3) if job.quantised else 2)
    # The sums of 128 tokens leave room in the registers only for packed weights and no input.
    block = _MatmulBlock(min(tokens, 128 if job.quantised else 64), 8, 1, warpgroups=True)
    fits = block.shared_bytes + _STATIC_SHARED_BYTES <= gpu.shared_bytes
    return block if gpu.warpgroups and fits else _MatmulBlock(64, 8, 1)


def _column_splits(context: Context, job: Job, multiprocessors_filled: float) -> int:
    """Return how many blocks share each sum, so that a small product still fills the GPU."""
    multiprocessors = context.gpu.multiprocessors
    if not context.deterministic:
        splits = int(multiprocessors / multiprocessors_filled)
    elif job.experts:
        splits = 1
    else:  # The same for any step: enough for a small one, and cheap enough for a large one.
        splits = min(2 * multiprocessors // job.matmul_blocks(warps=4), 4)
    return max(min(splits, job.strips // _LEAST_STRIPS_OF_A_SPLIT), 1)


def _to_halves(context: Context, job: Job) -> Launch:
    product = job.product
    rows = (product.rows or product.x).shape[0]
    columns = job.strips * STRIP_COLUMNS
    threads = min(round_up(ceil_div(columns, 16), 32), 1024)
    constants, arguments = input_terms(product)
    return kernel(
        _TO_HALVES,
        COLUMNS=job.columns,
        **constants,
        THREADS=threads,
        ROWS_PER_TOKEN=job.input_rows_per_token,
    ).bind(
        Grid((rows,), threads),
        **arguments,
        halves=context.workspace((rows, columns), np.float16),
        factors=context.workspace((rows,), np.float32),
    )


def _matrix_and_output_terms(job: Job) -> Terms:
    product, qkv = job.product, job.paged
    constants: Constants = {
        "COLUMNS": job.columns,
        "GATED": product.gate is not None,
        "ACTIVATION": product.activation or "identity",
        "ACCUMULATE": product.accumulate,
        "CAP": float(product.cap),
        "ROUTED": job.experts > 0,
        "EXPERTS": job.experts or 1,
        "USED": job.used,
        "QKV": bool(job.beside),
        "PAGED": qkv is not None,
        "OUT_WIDTH": sum(a.weights.rows for a in (product.affine, *(() if qkv else job.beside))),
        "TURNED": qkv is not None and qkv.turns is not None,
        "KV": qkv.kv.pool.dtype if qkv else np.dtype(np.float32),
        "KV_HEADS": qkv.kv.heads.kv if qkv else 1,
        "HEAD_SIZE": qkv.kv.heads.size if qkv else 1,
        "PAGE": PAGE,
        **layout.tables(job.formats),
    }
    arguments: Arguments = {
        "count": product.count,
        "out": product.out,
        "scale": product.scale,
        "layer": qkv.kv.layer if qkv else 0,
    }
    for i, affine in enumerate([*job.affines, None, None][:3]):
        weights = (affine or product.affine).weights
        constants |= {
            f"FORMAT{i}": layout.format_type(weights.format),
            f"ROWS{i}": weights.rows if affine else 0,
            f"BYTES{i}": layout.packed_bytes(weights.format, weights.rows, weights.columns),
            f"BIASED{i}": affine is not None and affine.bias is not None,
        }
        if affine:
            arguments |= {f"weights{i}": weights.data, f"bias{i}": affine.bias}
    if qkv:
        arguments |= {
            "positions": qkv.batch.positions,
            "sequences": qkv.batch.sequences,
            "page_table": qkv.batch.page_table,
            "turns": qkv.turns,
            "pool": qkv.kv.pool,
        }
    return constants, arguments
