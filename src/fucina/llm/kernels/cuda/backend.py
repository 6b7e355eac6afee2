"""Sends each operation to its lowering."""

import numpy as np

from fucina.device import Device, Launch
from fucina.device.buffer import Array
from fucina.device.cuda import Gpu
from fucina.errors import UnsupportedError
from fucina.llm.formats import Format
from fucina.llm.kernels import operations
from fucina.llm.kernels.backend import Backend, Workspace
from fucina.llm.kernels.cuda import attention, experts, layout, products, qkv, tokens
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

    def lower(self, operation: operations.Operation, workspace: Workspace) -> list[Launch]:
        if lacking := _lacking(operation):
            raise UnsupportedError(
                f"This model needs {lacking}, which the CUDA backend lacks. Run it on the CPU."
            )
        context = Context(self._gpu, workspace, self._arrivals, self._deterministic)
        match operation:
            case operations.Lookup():
                return [tokens.lower_lookup(operation)]
            case operations.Turns():
                return [tokens.lower_turns(operation)]
            case operations.Product():
                return products.lower_product(context, products.Job(operation))
            case operations.ProjectQkv():
                return qkv.lower_qkv(context, operation)
            case operations.Attend():
                return attention.lower_attention(context, operation)
            case operations.MixExperts():
                return experts.lower_experts(context, operation)
            case operations.Sample():
                return [tokens.lower_sample(context, operation)]
            case operations.Randomise():
                return [tokens.lower_randomise(context, operation)]
        raise TypeError(f"{type(operation).__name__} has no lowering")


def _lacking(op: operations.Operation) -> str:
    """Name what an operation asks for that no CUDA kernel computes, if anything."""
    needs = {}
    match op:
        case operations.Blend():
            needs = {"a norm or gate after a product": True}
        case operations.DeltaRule():
            needs = {"the gated delta rule": True}
        case operations.Turns():
            needs = {
                "partial rotary": 2 * op.frequencies.shape[0] < op.out.shape[1],
                "scaled turns": op.magnitude != 1,
            }
        case operations.Product():
            needs = {
                "a soft cap": op.cap > 0,
                str(op.activation): op.activation in ("sigmoid", "clamped_swiglu"),
            }
        case operations.ProjectQkv():
            needs = {"shared keys": op.key is None, "a norm of values": op.normed_values}
        case operations.Attend():
            needs = {"sinks": op.sinks is not None, "heads past 256": op.kv.heads.size > 256}
        case operations.MixExperts():
            needs = {
                "experts with biases": op.biases is not None,
                op.activation: op.activation in ("sigmoid", "clamped_swiglu"),
                "a router with its own norm": op.router_norm is not None or op.router_scale != 1,
                "experts with scales": op.expert_scales is not None,
                "experts apart from the residual": op.out is not None,
            }
    return " and ".join(name for name, needed in needs.items() if needed)
