"""Lowers a mixture of experts. Routing stays on the device."""

from dataclasses import replace

import numpy as np

from fucina.device import Buffer, Contract, Grid, Launch, Tolerance, reads, updates, writes
from fucina.device.buffer import ceil_div
from fucina.llm.formats import F32
from fucina.llm.kernels.cuda.context import Context, extended, kernel
from fucina.llm.kernels.cuda.products import EXPERT_SCALES, Job, matmul, matvec
from fucina.llm.kernels.operations import MixExperts, Product
from fucina.llm.kernels.terms import COUNT

_ROUTE = Contract(
    "route",
    (
        COUNT,
        reads("scores", np.float32, ("capacity", "EXPERTS")),
        writes("chosen", np.int32, ("capacity", "USED")),
        writes("shares", np.float32, ("capacity", "USED")),
    ),
)
_LIST_MEMBERS = Contract(
    "list_members",
    (
        COUNT,
        reads("chosen", np.int32, ("capacity", "USED")),
        writes("loads", np.int32, ("EXPERTS",)),
        writes("members", np.int32, ("EXPERTS", "capacity")),
    ),
)
_ADD_EXPERTS = Contract(
    "add_experts",
    (
        COUNT,
        reads("shares", np.float32, ("capacity", "USED")),
        reads("outputs", np.float32, ("capacity * USED", "width")),
        updates("out", np.float32, ("capacity", "width"), tolerance=Tolerance(of_peak=3e-3)),
    ),
    {"scale": float},
)


def lower_experts(context: Context, op: MixExperts) -> list[Launch]:
    capacity, experts = op.x.shape[0], op.router.rows
    scores = context.workspace((capacity, experts), np.float32)
    hidden = context.workspace((capacity * op.used, op.up.rows), np.float32)
    _, gate, to_hidden, from_hidden = op.affines
    # In float32 whatever the batch, since a rounded score may choose another expert.
    router = matvec(context, Job(op.routing(scores)))
    up = Product(op.count, op.x, to_hidden, hidden, op.norm, gate, op.activation)
    down = Product(
        op.count, hidden, from_hidden, op.out or op.x, scale=op.scale, accumulate=op.out is None
    )

    jobs = [Job(part, used=op.used) for part in (up, down)]
    rarely_shared = capacity * op.used <= experts and not context.deterministic
    one_by_one = rarely_shared and all(job.matvec_tokens(context.gpu) for job in jobs)
    if one_by_one or F32 in (op.gate.format, op.up.format, op.down.format):
        return [router, *(matvec(context, job, scores, op.expert_scales) for job in jobs)]
    return [router, *_grouped_by_expert(context, op, scores, up, down)]


def _grouped_by_expert(
    context: Context, op: MixExperts, scores: Buffer, up: Product, down: Product
) -> list[Launch]:
    (capacity, width), experts = op.x.shape, op.router.rows
    chosen = context.workspace((capacity, op.used), np.int32)
    shares = context.workspace((capacity, op.used), np.float32)
    loads = context.workspace((experts,), np.int32)
    members = context.workspace((experts, capacity), np.int32)
    outputs = context.workspace((capacity * op.used, width), np.float32)
    unmixed = replace(down, out=outputs, scale=1.0, accumulate=False)

    def step(contract: Contract, grid: Grid, **arguments: Buffer | float | None) -> Launch:
        return kernel(
            contract,
            "experts.cu",
            EXPERTS=experts,
            USED=op.used,
            THREADS=grid.threads,
            SCALED_EXPERTS=EXPERT_SCALES in contract.operands,
            ACCUMULATE=down.accumulate,
            **{contract.name.upper(): True},
        ).bind(grid, count=op.count, **arguments)

    route = extended(_ROUTE, EXPERT_SCALES, op.expert_scales is not None)
    rows, columns = Grid((capacity,), 128), Grid((ceil_div(width, 256), capacity), 256)
    return [
        step(
            route, rows, scores=scores, expert_scales=op.expert_scales, chosen=chosen, shares=shares
        ),
        step(_LIST_MEMBERS, Grid((experts,), 1024), chosen=chosen, loads=loads, members=members),
        *matmul(context, Job(up, used=op.used), loads, members),
        *matmul(context, Job(unmixed, used=op.used), loads, members),
        step(_ADD_EXPERTS, columns, shares=shares, outputs=outputs, out=down.out, scale=op.scale),
    ]
