"""Qwen3.5, dense and MoE: three layers of Gated DeltaNet to one of gated attention."""

from functools import partial
from typing import Any

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import UnsupportedError
from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import DeltaHeads, Node
from fucina.llm.families import blocks, rope
from fucina.llm.families.config import (
    GATED_NAMES,
    HALVES_NAMES,
    HEAD_NORM_NAMES,
    convert_decoder,
    expert_names,
    layers_of_kind,
)
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import MAX_BLOCKS, Fields
from fucina.llm.families.tensors import Target, Tensor, Transform, mapped, reordered, stack_experts

_EXPERT_NAMES: dict[str, Target] = {
    **expert_names("layers.N.mlp.gate", "layers.N.mlp.experts"),
    "layers.N.mlp.shared_expert.gate_proj": "blk.N.ffn_gate_shexp",
    "layers.N.mlp.shared_expert.up_proj": "blk.N.ffn_up_shexp",
    "layers.N.mlp.shared_expert.down_proj": "blk.N.ffn_down_shexp",
    "layers.N.mlp.shared_expert_gate": "blk.N.ffn_gate_inp_shexp",
}
_PERIOD = 4
_MAX_HEADS, _MAX_SIZE, _MAX_TAPS = 1024, 1024, 16


def _flat_filters(tensor: Tensor) -> Tensor:
    """Their shape is the one sign of MLX's checkpoints, whose norms would be read wrongly."""
    if len(tensor.shape) == 3 and tensor.shape[1] > 1:
        raise UnsupportedError(
            f"The tensor {tensor.origin!r} has the shape {list(tensor.shape)}, as MLX saves it, "
            "which changes other weights too. Use the model's original checkpoint, or a GGUF file."
        )
    return mapped(lambda weight: weight.reshape(len(weight), -1))(tensor)


def _delta_names(heads: DeltaHeads) -> dict[str, Target]:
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
        "layers.N.post_attention_layernorm": "blk.N.post_attention_norm",
    }


def _convert_rope(config: Fields, head_size: int) -> Converted:
    # Pairs are dealt out among time, height and width. In text, all three are the position.
    section = rope.rope_section(config)
    section.ignore("mrope_section", "mrope_interleaved")
    size = rope.turned_size(config, section, head_size)
    settings, derived = rope.convert_rope(config, section, size)
    sections = np.bincount(np.arange(size // 2) % 3, minlength=4).astype(np.int32)
    return settings | {"rope.dimension_sections": sections}, derived


def _convert(own_names: dict[str, Target], config: Fields, tensors: Tensors) -> Converted:
    config.assume(head_dim=256, partial_rotary_factor=0.25, max_position_embeddings=32768)
    config.choice("attn_output_gate", True)
    config.choice("output_gate_type", "swish", "silu")
    config.choice("attention_bias", False)
    config.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    heads = DeltaHeads(
        config.count("linear_num_key_heads", 16, _MAX_HEADS),
        config.count("linear_num_value_heads", 32, _MAX_HEADS),
        config.count("linear_key_head_dim", 128, _MAX_SIZE),
        config.count("linear_value_head_dim", 128, _MAX_SIZE),
        config.count("linear_conv_kernel_dim", 4, _MAX_TAPS),
    )
    if heads.values % heads.keys:
        raise config.invalid("linear_num_value_heads", f"a multiple of the {heads.keys} key heads")
    names = HALVES_NAMES | HEAD_NORM_NAMES | _delta_names(heads) | own_names
    settings, renamed = convert_decoder(config, tensors, names, _convert_rope)
    for name, tensor in renamed.items():
        if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
            renamed[name] = mapped(lambda weight: weight + 1)(tensor)
    period = config.count("full_attention_interval", _PERIOD)
    recurrent = layers_of_kind(config, "linear_attention", lambda layer: (layer + 1) % period > 0)
    own: dict[str, Any] = {
        "ssm.group_count": heads.keys,
        "ssm.time_step_rank": heads.values,
        "ssm.state_size": heads.key_size,
        "ssm.inner_size": heads.values * heads.value_size,
        "ssm.conv_kernel": heads.taps,
        "attention.recurrent_layers": np.array(recurrent),
        "full_attention_interval": [*recurrent, False].index(False) + 1,  # For older readers.
    }
    return settings | own, renamed


def _convert_moe(config: Fields, tensors: Tensors) -> Converted:
    shared = config.count("shared_expert_intermediate_size", 512)
    config.assume(intermediate_size=shared)
    config.choice("norm_topk_prob", True)
    config.choice("decoder_sparse_step", 1)
    settings, renamed = _convert(_EXPERT_NAMES, config, stack_experts(tensors, config.origin))
    settings["expert_count"] = config.count("num_experts", 256)
    settings["expert_used_count"] = config.count("num_experts_per_tok", 8)
    settings["expert_feed_forward_length"] = config.count("moe_intermediate_size", 512)
    return settings | {"expert_shared_feed_forward_length": shared}, renamed


def _delta_net(
    graph: GraphBuilder, settings: Fields, x: Node, block: str, heads: DeltaHeads
) -> Node:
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


def _delta_heads(settings: Fields) -> DeltaHeads:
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


def _experts(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
    hidden = settings.count("expert_shared_feed_forward_length")
    shared = blocks.gated_network(graph, x, f"{block}.ffn_{{}}_shexp", hidden, "silu")
    gate = graph.activation(graph.dot(x, f"{block}.ffn_gate_inp_shexp"), "sigmoid")
    return graph.add(blocks.routed_experts(graph, settings, x, block), graph.multiply(shared, gate))


def _logits(feed_forward: blocks.Branch, graph: GraphBuilder, settings: Fields) -> Node:
    settings.ignore("rope.dimension_sections")
    layers, heads = settings.count("block_count", limit=MAX_BLOCKS), _delta_heads(settings)
    period = settings.count("full_attention_interval", _PERIOD)
    recurrent = settings.pattern("attention.recurrent_layers", layers, period)
    attention = blocks.RotaryAttention(halves=True, head_norms=True, partial=True, gated=True)

    def mix(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
        if recurrent[blocks.layer_of(block)]:
            return _delta_net(graph, settings, x, block, heads)
        return attention(graph, settings, x, block)

    # The last blocks of a file may be for drafting further tokens. The logits do not need them.
    drafting = settings.count("nextn_predict_layers", 0, layers - 1, least=0)
    graph.pass_over(*(f"blk.{layer}" for layer in range(layers - drafting, layers)))
    settings.replace("block_count", layers - drafting)
    return blocks.decoder(graph, settings, feed_forward, mix, second_norm="post_attention_norm")


_OTHER_PARTS = ("visual", "mtp")
QWEN35 = Family(
    "qwen35",
    partial(_convert, GATED_NAMES),
    partial(_logits, blocks.gated_feed_forward),
    _OTHER_PARTS,
)
QWEN35_MOE = Family("qwen35moe", _convert_moe, partial(_logits, _experts), _OTHER_PARTS)
