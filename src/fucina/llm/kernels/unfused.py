"""Takes a fused product apart, so that what fusion gains can be measured."""

from dataclasses import replace

import numpy as np

from fucina.device import Buffer
from fucina.device.buffer import Allocate
from fucina.llm.kernels.operations import Blend, Operation, Product


def unfuse(op: Product, workspace: Allocate) -> list[Operation]:
    """Return operations that together do what `op` does. An activation stays with its product."""
    if op.rows is not None or op.cap:  # The head, which reads only some rows.
        return [op]
    parts: list[Operation] = []

    def like(buffer: Buffer) -> Buffer:
        return workspace(buffer.shape, np.float32)

    if op.norm and op.norm.kind == "rms":
        normed = like(op.x)
        parts.append(Blend(op.count, op.x, normed, op.norm))
        op = replace(op, x=normed, norm=None)
    if not (op.gate or op.accumulate):
        return [*parts, op]

    gates = residual = None
    if op.gate:
        gates = like(op.out)
        parts.append(Product(op.count, op.x, op.gate, gates, op.norm, activation=op.activation))
    y, activation = like(op.out), None if op.gate else op.activation
    parts.append(replace(op, out=y, gate=None, activation=activation, accumulate=False))
    if op.accumulate:  # A blend does not work in place.
        residual = like(op.out)
        parts.append(Blend(op.count, op.out, residual))
    return [*parts, Blend(op.count, y, op.out, gate=gates, residual=residual)]
