"""Sends each operation to its lowering."""

import numpy as np

from fucina.device import Device, Launch
from fucina.device.buffer import Array
from fucina.device.cuda import Gpu
from fucina.llm.formats import Format
from fucina.llm.kernels import operations as ops
from fucina.llm.kernels.backend import Backend, Workspace
from fucina.llm.kernels.cuda import (
    attention,
    blending,
    experts,
    layout,
    products,
    qkv,
    recurrence,
    tokens,
)
from fucina.llm.kernels.cuda.context import ARRIVAL_COUNTERS, Context


class CudaBackend(Backend):
    layout = "cuda-strips-2"
    buckets = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
    transposed_keys = False

    def __init__(self, device: Device, deterministic: bool = False) -> None:
        """If `deterministic`, a token's logits are the same bits in a step of any size."""
        super().__init__(device)
        assert isinstance(device, Gpu)
        self._gpu, self._deterministic = device, deterministic
        self._arrivals = device.allocate((ARRIVAL_COUNTERS,), np.uint32)

    def packed_bytes(self, weight_format: Format, rows: int, columns: int) -> int:
        return layout.packed_bytes(weight_format, rows, columns)

    def pack(self, weight_format: Format, blocks: Array) -> Array:
        return layout.pack(weight_format, blocks)

    def lower(self, operation: ops.Operation, workspace: Workspace) -> list[Launch]:
        context = Context(self._gpu, workspace, self._arrivals, self._deterministic, self.choices)
        match operation:
            case ops.Lookup():
                return [tokens.lower_lookup(operation)]
            case ops.Turns():
                return [tokens.lower_turns(operation)]
            case ops.Product():
                return products.lower_product(context, products.Job(operation))
            case ops.Blend():
                return [blending.lower_blend(operation)]
            case ops.ProjectQkv():
                return qkv.lower_qkv(context, operation)
            case ops.Attend():
                return attention.lower_attention(context, operation)
            case ops.DeltaRule():
                return recurrence.lower_delta_rule(context, operation)
            case ops.MixExperts():
                return experts.lower_experts(context, operation)
            case ops.Sample():
                return [tokens.lower_sample(context, operation)]
            case ops.Randomise():
                return [tokens.lower_randomise(context, operation)]
