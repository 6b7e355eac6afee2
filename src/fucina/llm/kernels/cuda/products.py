"""Lowers products: to `matvec` for one token, and to `to_halves` and `matmul` for more."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fucina.device import Buffer, Contract, Grid, Launch, Tolerance, reads, scratch, updates, writes
from fucina.device.buffer import ceil_div, round_up
from fucina.device.contract import Operand
from fucina.device.kernel import Constant
from fucina.errors import UnsupportedError
from fucina.llm.formats import F32, Format
from fucina.llm.kernels.cuda import layout
from fucina.llm.kernels.cuda.context import ARRIVAL_COUNTERS, TUNE, Context, Terms, kernel
from fucina.llm.kernels.cuda.layout import GROUP, STRIP_COLUMNS, TILE_ROWS
from fucina.llm.kernels.operations import PAGE, Affine, Product, ProjectQkv

FLOAT_INPUTS = Tolerance(of_peak=1e-5)
HALF_INPUTS = Tolerance(of_peak=2e-3)
BYTE_INPUTS = Tolerance(of_peak=1.5e-2)

_BYTE_GROUP_BYTES, _FLOAT_GROUP_BYTES = 48, 144
_STATIC_SHARED_BYTES = 20 << 10
"""More than `matvec` declares."""

_COUNT = reads("count", np.int32, (1,))
_INPUT = (
    reads("x", np.float32, ("x_rows", "COLUMNS"), alignment=16),
    reads("rows", np.int32, ("out_rows",), when="GATHERED"),
    reads("norm_weight", np.float32, ("COLUMNS",), alignment=16, when="NORMED"),
    reads("norm_bias", np.float32, ("COLUMNS",), alignment=16, when="CENTRED"),
)
_HALVES = np.float16, ("in_rows", f"round_up(COLUMNS, {STRIP_COLUMNS})"), 16
_TO_HALVES = Contract(
    "to_halves",
    (_COUNT, *_INPUT, writes("halves", *_HALVES), writes("factors", np.float32, ("in_rows",))),
    {"epsilon": float},
)


def _matrices_and_outputs(tolerance: Tolerance) -> tuple[Operand, ...]:
    return (
        *(
            reads(f"weights{i}", np.uint8, (f"EXPERTS * BYTES{i}",), 16, when=f"ROWS{i}")
            for i in range(3)
        ),
        *(reads(f"bias{i}", np.float32, (f"ROWS{i}",), when=f"BIASED{i}") for i in range(3)),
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
        (_COUNT, *_INPUT, scores, *_matrices_and_outputs(tolerance)),
        {"epsilon": float, "scale": float, "layer": int, "tiles": int},
    )


_MATMUL = Contract(
    "matmul",
    (
        _COUNT,
        reads("halves", *_HALVES),
        reads("factors", np.float32, ("in_rows",)),
        reads("loads", np.int32, ("EXPERTS",), when="ROUTED"),
        reads("members", np.int32, ("EXPERTS", "most_members"), when="ROUTED"),
        scratch("partial_sums", np.float32, ("split_blocks", "THREADS * TOKENS"), alignment=16),
        updates("arrivals", np.uint32, (ARRIVAL_COUNTERS,)),
        *_matrices_and_outputs(HALF_INPUTS),
    ),
    {"scale": float, "layer": int},
)


@dataclass(frozen=True)
class Job:
    """A product, with what the kernels can fuse into it.

    Where its matrices have experts, a gated product has `used` rows of output for each token, and
    the other as many rows of input.
    """

    product: Product
    beside: tuple[Affine, ...] = ()
    """The key and value matrices. Their outputs follow the product's own, or go to a pool."""
    paged: ProjectQkv | None = None
    """Gives the turns and the pool, if the product is to see to those."""
    used: int = 1

    @property
    def affines(self) -> list[Affine]:
        return [self.product.affine, *filter(None, [self.product.gate]), *self.beside]

    @property
    def formats(self) -> list[Format]:
        return [affine.weights.format for affine in self.affines]

    @property
    def columns(self) -> int:
        return self.product.affine.weights.columns

    @property
    def experts(self) -> int:
        return self.product.affine.weights.experts

    def blocks(self, tiles: int) -> int:
        """Return how many blocks cover the rows, if each takes so many tiles of one matrix."""
        side_by_side = self.product.affine, *self.beside
        return sum(ceil_div(affine.weights.rows, tiles * TILE_ROWS) for affine in side_by_side)


def lower_product(context: Context, job: Job) -> list[Launch]:
    alone = job.product.out.shape[0] == 1 and not context.deterministic
    if alone or F32 in job.formats:  # Tensor cores would round F32.
        return [matvec(context, job)]
    return matmul(context, job)


def matvec(context: Context, job: Job, scores: Buffer | None = None) -> Launch:
    """With experts, the launch chooses them by the router's `scores`."""
    gpu, product = context.gpu, job.product
    out_rows = product.out.shape[0]
    stages_bytes = any(weight_format.quantised for weight_format in job.formats)
    stages_floats = not all(weight_format.quantised for weight_format in job.formats)
    groups = round_up(job.columns, STRIP_COLUMNS) // GROUP * (1 if product.gate else job.used)
    token_bytes = groups * (stages_bytes * _BYTE_GROUP_BYTES + stages_floats * _FLOAT_GROUP_BYTES)
    most_tokens = (gpu.shared_bytes - _STATIC_SHARED_BYTES) // token_bytes
    if not most_tokens:
        raise UnsupportedError(
            f"Rows of {groups * GROUP:,} {job.formats[0]} weights are too long for the shared "
            f"memory of {gpu.name}. Use a quantised format, or `--device cpu`."
        )
    tokens = 1 if job.experts else min(out_rows, most_tokens, 4)
    token_blocks = ceil_div(out_rows, tokens)
    threads = TUNE.get("threads", 512 if groups >= 128 else 256)
    resident = TUNE.get("resident", 512 // threads)
    per_sm = resident
    if stages_floats and product.gate or F32 in job.formats:
        threads, resident, per_sm = 256, 1, 2
    slots = int(TUNE.get("per_sm", per_sm) * gpu.multiprocessors)
    tiles = min(ceil_div(job.blocks(1) * token_blocks, slots), job.blocks(1))

    constants, arguments = _matrix_and_output_terms(job)
    input_constants, inputs = _input_terms(product)
    return kernel(
        _matvec_contract(BYTE_INPUTS if stages_bytes else FLOAT_INPUTS),
        **constants | input_constants,
        THREADS=threads,
        RESIDENT_BLOCKS=resident,
        RING_REGISTERS=TUNE.get("ring", 64),
        PREFETCH_BYTES=TUNE.get("prefetch", 32 << 10),
        LATE_TRIGGER=TUNE.get("late", False),
        TOKENS=tokens,
        ALONE=token_blocks == (job.used if product.gate else 1),
        STAGES_BYTES=stages_bytes,
        STAGES_FLOATS=stages_floats,
    ).bind(
        Grid((job.blocks(tiles), token_blocks), threads, tokens * token_bytes),
        **arguments | inputs,
        scores=scores,
        tiles=tiles,
    )


def matmul(
    context: Context, job: Job, loads: Buffer | None = None, members: Buffer | None = None
) -> list[Launch]:
    """With experts, each has `loads[expert]` assignments, listed in `members[expert]`."""
    gpu, product = context.gpu, job.product
    out_rows = product.out.shape[0]
    quantised = all(weight_format.quantised for weight_format in job.formats)
    typical = ceil_div(out_rows, job.experts or 1)
    most = TUNE.get("expert_tokens", 128) if job.experts else TUNE.get("tokens", 128)
    warpgroups = gpu.warpgroups and gpu.shared_bytes > 136 << 10 and TUNE.get("wgmma", True)
    tokens = min(max(1 << (typical - 1).bit_length(), 8), most if quantised and (warpgroups or TUNE.get("mma128")) else 64)
    warpgroups = warpgroups and tokens >= 64
    warps = TUNE.get(f"warps{tokens}", 8 if tokens == 128 or tokens == 64 and out_rows > 64 and not job.experts else 4)
    resident = {8: 4, 16: 4, 32: 3, 64: 2, 128: 2}[tokens] if quantised else 2
    resident = TUNE.get(f"resident{tokens}", max(resident * 4 // warps, 1))
    stages = 3 + warpgroups

    # Each expert may end in a block that is not full.
    token_blocks = min(ceil_div(out_rows, tokens) + job.experts, out_rows)
    row_blocks = job.blocks(warps if product.gate else 2 * warps)
    blocks, strips = token_blocks * row_blocks, ceil_div(job.columns, STRIP_COLUMNS)
    slots = int(resident * gpu.multiprocessors * TUNE.get("fill", 1))
    splits = slots // blocks
    if context.deterministic:  # The order of a sum must not depend on the step's size.
        splits = 1 if job.experts else min(2 * gpu.multiprocessors // job.blocks(4 if product.gate else 8), 4)
    splits = max(min(splits, strips // TUNE.get("least_strips", 2)), 1)
    partial_sums = (blocks * splits if splits > 1 else 1, 32 * warps * tokens)

    preparation = _to_halves(context, job)
    constants, arguments = _matrix_and_output_terms(job)
    launch = kernel(
        _MATMUL,
        **constants,
        THREADS=32 * warps,
        RESIDENT_BLOCKS=resident,
        TOKENS=tokens,
        EARLY_LOAD=TUNE.get("early_load", tokens < 128),
        WARPGROUPS=warpgroups,
        PREFETCH_STRIPS=TUNE.get("strips_ahead", 0),
    ).bind(
        Grid((token_blocks, row_blocks, splits), 32 * warps, stages * tokens * 2 * STRIP_COLUMNS),
        **arguments,
        halves=preparation.buffers["halves"],
        factors=preparation.buffers["factors"],
        loads=loads,
        members=members,
        partial_sums=context.workspace(partial_sums, np.float32),
        arrivals=context.arrivals,
    )
    return [preparation, launch]


def _to_halves(context: Context, job: Job) -> Launch:
    product = job.product
    rows = (product.rows or product.x).shape[0]
    columns = round_up(job.columns, STRIP_COLUMNS)
    threads = min(round_up(ceil_div(columns, 16), 32), 1024)
    constants, arguments = _input_terms(product)
    per_token = 1 if product.gate else job.used
    return kernel(_TO_HALVES, **constants, THREADS=threads, ROWS_PER_TOKEN=per_token).bind(
        Grid((rows,), threads),
        **arguments,
        halves=context.workspace((rows, columns), np.float16),
        factors=context.workspace((rows,), np.float32),
    )


def _input_terms(product: Product) -> Terms:
    norm = product.norm
    constants: dict[str, Constant] = {
        "COLUMNS": product.affine.weights.columns,
        "GATHERED": product.rows is not None,
        "NORMED": norm is not None,
        "CENTRED": norm is not None and norm.kind == "layer",
    }
    return constants, {
        "count": product.count,
        "x": product.x,
        "rows": product.rows,
        "norm_weight": norm.weight if norm else None,
        "norm_bias": norm.bias if norm else None,
        "epsilon": norm.epsilon if norm else 0.0,
    }


def _matrix_and_output_terms(job: Job) -> Terms:
    product, qkv = job.product, job.paged
    constants: dict[str, Constant] = {
        "COLUMNS": job.columns,
        "GATED": product.gate is not None,
        "ACTIVATION": product.activation or "identity",
        "ACCUMULATE": product.accumulate,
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
    }
    arguments: dict[str, Buffer | float | None] = {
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
