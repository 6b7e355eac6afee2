"""Gated DeltaNet, a recurrent branch: from a checkpoint to GGUF's terms, and on to a graph."""

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import UnsupportedError
from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import DeltaHeads, Node
from fucina.llm.families import blocks
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import Target, Tensor, Transform, mapped, reordered

_MAX_HEADS, _MAX_SIZE, _MAX_TAPS = 1024, 1024, 16


def convert(config: Fields) -> tuple[dict[str, int], dict[str, Target]]:
    """Return GGUF's settings for the branch, and the names of its tensors."""
    heads = DeltaHeads(
        config.count("linear_num_key_heads", 16, _MAX_HEADS),
        config.count("linear_num_value_heads", 32, _MAX_HEADS),
        config.count("linear_key_head_dim", 128, _MAX_SIZE),
        config.count("linear_value_head_dim", 128, _MAX_SIZE),
        config.count("linear_conv_kernel_dim", 4, _MAX_TAPS),
    )
    if heads.values % heads.keys:
        raise config.invalid("linear_num_value_heads", f"a multiple of the {heads.keys} key heads")
    settings = {
        "ssm.group_count": heads.keys,
        "ssm.time_step_rank": heads.values,
        "ssm.state_size": heads.key_size,
        "ssm.inner_size": heads.values * heads.value_size,
        "ssm.conv_kernel": heads.taps,
    }
    return settings, _names(heads)


def _names(heads: DeltaHeads) -> dict[str, Target]:
    """A checkpoint keeps a key head's value heads together; GGUF deals them out in turn."""
    order = np.arange(heads.values).reshape(heads.keys, -1).T.ravel()
    values: Array = np.add.outer(order * heads.value_size, np.arange(heads.value_size)).ravel()
    first = heads.channels - len(values)
    channels = np.concatenate([np.arange(first), first + values])

    def then(earlier: Transform, later: Transform) -> Transform:
        return lambda tensor: later(earlier(tensor))

    filters = then(_flat_filters, reordered(channels))
    rates = then(mapped(lambda logarithm: -np.exp(logarithm)), reordered(order, axis=-1))
    return {
        "layers.N.linear_attn.in_proj_qkv": {"blk.N.attn_qkv": reordered(channels)},
        "layers.N.linear_attn.in_proj_z": {"blk.N.attn_gate": reordered(values)},
        "layers.N.linear_attn.in_proj_a": {"blk.N.ssm_alpha": reordered(order)},
        "layers.N.linear_attn.in_proj_b": {"blk.N.ssm_beta": reordered(order)},
        "layers.N.linear_attn.conv1d": {"blk.N.ssm_conv1d": filters},
        "layers.N.linear_attn.dt_bias": {"blk.N.ssm_dt.bias": reordered(order, axis=-1)},
        "layers.N.linear_attn.A_log": {"blk.N.ssm_a": rates},
        "layers.N.linear_attn.norm": "blk.N.ssm_norm",
        "layers.N.linear_attn.out_proj": {"blk.N.ssm_out": reordered(values, axis=-1)},
    }


def _flat_filters(tensor: Tensor) -> Tensor:
    """Their shape is the one sign of MLX's checkpoints, whose norms would be read wrongly."""
    if len(tensor.shape) == 3 and tensor.shape[1] > 1:
        raise UnsupportedError(
            f"The tensor {tensor.origin!r} has the shape {list(tensor.shape)}, as MLX saves it, "
            "which changes other weights too. Use the model's original checkpoint, or a GGUF file."
        )
    return mapped(lambda weight: weight.reshape(len(weight), -1))(tensor)


def read_heads(settings: Fields) -> DeltaHeads:
    values = settings.count("ssm.time_step_rank", limit=_MAX_HEADS)
    inner = settings.count("ssm.inner_size", limit=values * _MAX_SIZE)
    if inner % values:
        raise settings.invalid("ssm.inner_size", f"a multiple of the {values} value heads")
    return DeltaHeads(
        settings.count("ssm.group_count", limit=_MAX_HEADS),
        values,
        settings.count("ssm.state_size", limit=_MAX_SIZE),
        inner // values,
        settings.count("ssm.conv_kernel", limit=_MAX_TAPS),
    )


def branch(graph: GraphBuilder, settings: Fields, x: Node, block: str, heads: DeltaHeads) -> Node:
    def pair(joined: str, **widths: int) -> list[Node]:
        """Newer converters join the two matrices."""
        if graph.has(f"{block}.{joined}"):
            return graph.linear_parts(x, f"{block}.{joined}", list(widths.values()))
        return [graph.linear(x, f"{block}.{name}", width) for name, width in widths.items()]

    mixed, gate = pair(
        "attn_qkv_gate", attn_qkv=heads.channels, attn_gate=heads.values * heads.value_size
    )
    strengths, steps = pair("ssm_beta_alpha", ssm_beta=heads.values, ssm_alpha=heads.values)
    recalled = graph.delta_rule(mixed, steps, strengths, block, heads)
    normed = graph.head_norm(
        recalled, f"{block}.ssm_norm", heads.value_size, blocks.epsilon(settings)
    )
    gated = graph.multiply(normed, graph.activation(gate, "silu"))
    return graph.linear(gated, f"{block}.ssm_out", x.width)
