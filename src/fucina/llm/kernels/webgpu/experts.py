"""Lowers a mixture of experts. Routing stays on the device."""

import numpy as np

from fucina.device import Contract, Grid, Launch, Tolerance, reads, updates, writes
from fucina.device.buffer import ceil_div
from fucina.llm.kernels.operations import MixExperts, Product
from fucina.llm.kernels.terms import COUNT
from fucina.llm.kernels.webgpu.context import Context, kernel
from fucina.llm.kernels.webgpu.products import Job, lower_product

_THREADS = 128
_ROUTE = Contract(
    "route",
    (
        COUNT,
        reads("scores", np.float32, ("capacity", "EXPERTS")),
        reads("expert_scales", np.float32, ("EXPERTS",), when="SCALED"),
        writes("chosen", np.int32, ("capacity", "USED")),
        writes("shares", np.float32, ("capacity", "USED")),
    ),
)
_LIST_MEMBERS = Contract(
    "list_members",
    (
        COUNT,
        reads("chosen", np.int32, ("capacity", "USED")),
        writes("loads", np.int32, ("experts",)),
        writes("members", np.int32, ("experts", "capacity")),
    ),
)
_ADD_EXPERTS = Contract(
    "add_experts",
    (
        COUNT,
        reads("shares", np.float32, ("capacity", "USED")),
        reads("outputs", np.float32, ("capacity * USED", "width")),
        updates("out", np.float32, ("capacity", "width"), tolerance=Tolerance(of_peak=1e-5)),
    ),
    {"scale": float},
)


def lower_experts(context: Context, op: MixExperts) -> list[Launch]:
    (capacity, width), experts = op.x.shape, op.router.rows
    scores = context.workspace((capacity, experts), np.float32)
    chosen = context.workspace((capacity, op.used), np.int32)
    shares = context.workspace((capacity, op.used), np.float32)
    hidden = context.workspace((capacity * op.used, op.up.rows), np.float32)
    outputs = context.workspace((capacity * op.used, width), np.float32)
    _, gate, to_hidden, from_hidden = op.affines
    up = Job(Product(op.count, op.x, to_hidden, hidden, op.norm, gate, op.activation), used=op.used)
    down = Job(Product(op.count, hidden, from_hidden, outputs), used=op.used)

    route = kernel(_ROUTE, EXPERTS=experts, USED=op.used, SCALED=op.expert_scales is not None).bind(
        Grid((capacity,), _THREADS),
        count=op.count,
        scores=scores,
        expert_scales=op.expert_scales,
        chosen=chosen,
        shares=shares,
    )
    launches = [*lower_product(context, Job(op.routing(scores))), route]
    routes = {"chosen": chosen}
    if not up.row_by_row(context):
        routes = {
            "loads": context.workspace((experts,), np.int32),
            "members": context.workspace((experts, capacity), np.int32),
        }
        listing = kernel(_LIST_MEMBERS, USED=op.used)
        grid = Grid((experts,), _THREADS)
        launches.append(listing.bind(grid, count=op.count, chosen=chosen, **routes))
    add = kernel(_ADD_EXPERTS, USED=op.used, ACCUMULATE=op.out is None).bind(
        Grid((capacity, ceil_div(width, _THREADS)), _THREADS),
        count=op.count,
        shares=shares,
        outputs=outputs,
        out=op.out or op.x,
        scale=op.scale,
    )
    products = [each for job in (up, down) for each in lower_product(context, job, **routes)]
    return [*launches, *products, add]
