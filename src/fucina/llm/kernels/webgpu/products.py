"""Lowers products: to `matvec` for a few tokens, and to `matmul` for more."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fucina.device import Buffer, Contract, Grid, Launch, Tolerance, reads, updates, writes
from fucina.device.buffer import ceil_div, round_up
from fucina.device.contract import Operand
from fucina.llm.kernels.gpu import PAGE_TABLE, POOL, FusedProduct, input_terms, paging_terms
from fucina.llm.kernels.operations import Weights
from fucina.llm.kernels.terms import COUNT, Constants, Terms, norm_arguments
from fucina.llm.kernels.webgpu.context import Context, kernel, pool_constants, power_of_two
from fucina.llm.kernels.webgpu.layout import GROUP
from fucina.llm.kernels.webgpu.matrices import (
    MATRICES,
    WINDOW_SCALARS,
    Window,
    matrix_terms,
    windows,
)

FLOAT_SUMS = Tolerance(of_peak=1e-5)
POOLED_SUMS = replace(FLOAT_SUMS, relative=2**-11)

_MOST_SINGLE_ROWS = 8
"""Up to so many rows of output for each matrix, every row reads the weights by itself."""
_FEW_TILES = 256
"""With fewer workgroups, a large GPU needs more threads in each to keep its memory busy."""

_ROWS = reads("rows", np.int32, ("out_rows",), when="GATHERED")
_PREPARE_INPUTS = Contract(
    "prepare_inputs",
    (
        COUNT,
        _ROWS,
        reads("x", np.float32, ("x_rows", "columns")),
        reads("norm_weight", np.float32, ("columns",), when="NORMED"),
        reads("norm_bias", np.float32, ("columns",), when="CENTRED"),
        writes("prepared", np.float32, ("out_rows", "padded_columns"), tolerance=FLOAT_SUMS),
    ),
    {"epsilon": float},
)


def _product_contract(name: str, *others: Operand) -> Contract:
    operands = (
        COUNT,
        _ROWS,
        reads("x", np.float32, ("x_rows", f"round_up(COLUMNS, {GROUP})"), 16),
        reads("norm_weight", np.float32, ("COLUMNS",), 16, when="NORMED"),
        *MATRICES,
        *(
            reads(f"bias{i}", np.float32, (f"EXPERTS * ROWS{i}",), when=f"BIASED{i}")
            for i in range(3)
        ),
        updates("out", np.float32, ("out_rows", "OUT_WIDTH"), tolerance=FLOAT_SUMS),
        reads("positions", np.int32, ("out_rows",), when="PAGED"),
        reads("sequences", np.int32, ("out_rows",), when="PAGED"),
        replace(PAGE_TABLE, when="PAGED"),
        reads("turns", np.float32, ("out_rows", "HEAD_SIZE"), 16, when="TURNED"),
        updates("pool", *POOL, when="PAGED", tolerance=POOLED_SUMS),
    )
    integers = dict.fromkeys(("first_expert", "experts", "layer"), int)
    floats = dict.fromkeys(("epsilon", "scale", "cap"), float)
    return Contract(name, (*operands, *others), {**WINDOW_SCALARS, **integers, **floats})


_MATVEC = _product_contract("matvec", reads("chosen", np.int32, ("tokens", "USED"), when="ROUTED"))
_MATMUL = _product_contract(
    "matmul",
    reads("loads", np.int32, ("EXPERTS",), when="ROUTED"),
    reads("members", np.int32, ("EXPERTS", "most_members"), when="ROUTED"),
)


class Job(FusedProduct):
    """A product, with the sizes that decide its kernel and its grid."""

    @property
    def matrices(self) -> list[Weights]:
        return [affine.weights for affine in self.affines]

    def row_by_row(self, context: Context) -> bool:
        """Whether it takes `matvec`, whose sums are the same in a step of any size."""
        most = max(_MOST_SINGLE_ROWS * self.used, 2 * self.matrices[0].experts)
        return context.deterministic or self.out_rows <= most

    def workgroups(self, window: Window, tiles: int) -> int:
        """Return how many cover a window's rows, if each takes so many tiles of one matrix."""
        side_by_side = self.product.affine, *self.beside
        return sum(ceil_div(window.tiles_of(affine.weights), tiles) for affine in side_by_side)


def lower_product(context: Context, job: Job, **routes: Buffer) -> list[Launch]:
    """With experts, `routes` are the operands of the kernel that tell each row's."""
    product, row_by_row = job.product, job.row_by_row(context)
    fused_norm = not product.norm or (row_by_row and product.norm.kind == "rms")
    launches = []
    if not fused_norm or product.x.shape[1] % GROUP:
        launches.append(_prepare_inputs(context, job))
        prepared = launches[0].buffers["prepared"]
        job = replace(job, product=replace(product, x=prepared, norm=None, rows=None))
    return [*launches, *(_matvec if row_by_row else _matmul)(context, job, routes)]


def _prepare_inputs(context: Context, job: Job) -> Launch:
    product = job.product
    shape = (product.rows or product.x).shape[0], round_up(product.x.shape[1], GROUP)
    constants, arguments = input_terms(product)
    return kernel(_PREPARE_INPUTS, ROWS_PER_TOKEN=job.input_rows_per_token, **constants).bind(
        Grid(shape[:1], 256), **arguments, prepared=context.workspace(shape, np.float32)
    )


def _matvec(context: Context, job: Job, routes: dict[str, Buffer]) -> Iterator[Launch]:
    for window in windows(context, job.matrices):
        tiles = job.workgroups(window, 1)
        constants, arguments = _terms(context, job, window)
        grid = Grid((job.out_rows, tiles), _matvec_threads(context, job, tiles * job.used))
        yield kernel(_MATVEC, **constants).bind(grid, **arguments, **routes)


def _matvec_threads(context: Context, job: Job, workgroups: int) -> int:
    """Eight threads take a group of columns."""
    choice = context.choices["matvec_threads"]
    most = int(choice) if choice != "auto" else 512 if workgroups < _FEW_TILES else 256
    enough = 8 * power_of_two(ceil_div(job.matrices[0].columns, GROUP))
    return max(min(most, enough, context.gpu.most_threads), 64)


def _matmul(context: Context, job: Job, routes: dict[str, Buffer]) -> Iterator[Launch]:
    tokens = int(context.choices["product_tile"])
    for window in windows(context, job.matrices):
        constants, arguments = _terms(context, job, window)
        # A token chooses an expert at most once.
        token_tiles = ceil_div(job.out_rows // job.used, tokens)
        row_tiles = job.workgroups(window, 2 if job.product.gate else 4)
        grid = Grid((token_tiles, row_tiles, len(window.experts)), 4 * tokens)
        yield kernel(_MATMUL, **constants, TOKENS=tokens).bind(grid, **arguments, **routes)


def _terms(context: Context, job: Job, window: Window) -> Terms:
    product, qkv, experts = job.product, job.paged, job.matrices[0].experts
    own: Constants = {
        "GATHERED": product.rows is not None,
        "NORMED": product.norm is not None,
        "GATED": product.gate is not None,
        "ACTIVATION": product.activation or "identity",
        "CLAMPED": product.activation == "clamped_swiglu",
        "CAPPED": product.cap > 0,
        "ACCUMULATE": product.accumulate,
        "ROUTED": experts > 0,
        "EXPERTS": experts or 1,
        "USED": job.used,
        "QKV": bool(job.beside),
        "PAGED": qkv is not None,
        "TURNED": qkv is not None and qkv.turns is not None,
        "OUT_WIDTH": product.out.shape[1],
        "KV": np.dtype(np.float32),
        "LENGTHY": job.out_rows > _MOST_SINGLE_ROWS * job.used,
    }
    constants, arguments = matrix_terms(context, job.matrices, window)
    arguments |= {
        "count": product.count,
        "rows": product.rows,
        "x": product.x,
        **norm_arguments(product.norm),
        "out": product.out,
        "scale": product.scale,
        "cap": product.cap,
        "first_expert": window.experts.start,
        "experts": len(window.experts),
        "layer": 0,
    }
    for i, bias in enumerate([*(affine.bias for affine in job.affines), None, None][:3]):
        own[f"BIASED{i}"], arguments[f"bias{i}"] = bias is not None, bias
    if qkv:
        paging_constants, paging = paging_terms(qkv.batch, qkv.kv)
        own |= paging_constants | pool_constants(qkv.kv)
        arguments |= paging | {"turns": qkv.turns}
    return constants | own, arguments
