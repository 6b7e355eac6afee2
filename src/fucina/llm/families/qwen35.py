"""Qwen3.5, dense and MoE: three layers of Gated DeltaNet to one of gated attention."""

from functools import partial

import numpy as np

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks, delta_net, rope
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
from fucina.llm.families.tensors import Target, mapped, stack_experts

_NAMES: dict[str, Target] = {
    **HALVES_NAMES,
    **HEAD_NORM_NAMES,
    "layers.N.post_attention_layernorm": "blk.N.post_attention_norm",
}
_EXPERT_NAMES: dict[str, Target] = {
    **expert_names("layers.N.mlp.gate", "layers.N.mlp.experts"),
    "layers.N.mlp.shared_expert.gate_proj": "blk.N.ffn_gate_shexp",
    "layers.N.mlp.shared_expert.up_proj": "blk.N.ffn_up_shexp",
    "layers.N.mlp.shared_expert.down_proj": "blk.N.ffn_down_shexp",
    "layers.N.mlp.shared_expert_gate": "blk.N.ffn_gate_inp_shexp",
}
_PERIOD = 4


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
    delta_settings, delta_names = delta_net.convert(config)
    names = _NAMES | delta_names | own_names
    settings, renamed = convert_decoder(config, tensors, names, _convert_rope)
    # A checkpoint's norms multiply by one more than their weights, but for the recurrent branch's.
    for name, tensor in renamed.items():
        if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
            renamed[name] = mapped(lambda weight: weight + 1)(tensor)
    period = config.count("full_attention_interval", _PERIOD)
    recurrent = layers_of_kind(config, "linear_attention", lambda layer: (layer + 1) % period > 0)
    settings |= delta_settings
    settings["attention.recurrent_layers"] = np.array(recurrent)
    settings["full_attention_interval"] = [*recurrent, False].index(False) + 1  # For older readers.
    return settings, renamed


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


def _experts(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
    hidden = settings.count("expert_shared_feed_forward_length")
    shared = blocks.gated_network(graph, x, f"{block}.ffn_{{}}_shexp", hidden, "silu")
    gate = graph.activation(graph.dot(x, f"{block}.ffn_gate_inp_shexp"), "sigmoid")
    return graph.add(blocks.routed_experts(graph, settings, x, block), graph.multiply(shared, gate))


def _logits(feed_forward: blocks.Branch, graph: GraphBuilder, settings: Fields) -> Node:
    settings.ignore("rope.dimension_sections")
    layers, heads = settings.count("block_count", limit=MAX_BLOCKS), delta_net.read_heads(settings)
    period = settings.count("full_attention_interval", _PERIOD)
    recurrent = settings.pattern("attention.recurrent_layers", layers, period)
    attention = blocks.RotaryAttention(halves=True, head_norms=True, partial=True, gated=True)

    def mix(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
        if recurrent[blocks.layer_of(block)]:
            return delta_net.branch(graph, settings, x, block, heads)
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
