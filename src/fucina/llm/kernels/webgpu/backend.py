"""Sends each operation to its lowering."""

from fucina.device import Device, Launch
from fucina.device.buffer import Array
from fucina.device.webgpu import WebGpu
from fucina.llm.formats import Format
from fucina.llm.kernels import operations as ops
from fucina.llm.kernels.backend import Backend, Workspace
from fucina.llm.kernels.webgpu import (
    attention,
    blending,
    experts,
    layout,
    products,
    qkv,
    recurrence,
    tokens,
)
from fucina.llm.kernels.webgpu.context import Context
from fucina.llm.kernels.webgpu.layout import PACKED_FORMATS


class WebGpuBackend(Backend):
    layout = "webgpu-tiles-1"
    buckets = (1, 8, 64, 512)
    transposed_keys = False
    formats = PACKED_FORMATS

    def __init__(self, device: Device, deterministic: bool = False) -> None:
        """If `deterministic`, a token's logits are the same bits in a step of any size."""
        super().__init__(device)
        assert isinstance(device, WebGpu)
        self._gpu, self._deterministic = device, deterministic

    def packed_bytes(self, weight_format: Format, rows: int, columns: int) -> int:
        return layout.packed_bytes(weight_format, rows, columns)

    def pack(self, weight_format: Format, blocks: Array) -> Array:
        return layout.pack(weight_format, blocks)

    def lower(self, operation: ops.Operation, workspace: Workspace) -> list[Launch]:
        context = Context(self._gpu, workspace, self._deterministic, self.choices)
        match operation:
            case ops.Lookup():
                return tokens.lower_lookup(context, operation)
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
                return tokens.lower_randomise(context, operation)
