"""Phi-3 and Phi-4: Llama's decoder with joined matrices, partial rotary and LongRoPE."""

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks, rope
from fucina.llm.families.config import HALVES_NAMES, convert_decoder
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import MAX_CONTEXT, Fields
from fucina.llm.families.tensors import Target

_NAMES: dict[str, Target] = {
    "layers.N.self_attn.qkv_proj": "blk.N.attn_qkv",
    "layers.N.mlp.gate_up_proj": "blk.N.ffn_up",
    "layers.N.mlp.down_proj": "blk.N.ffn_down",
}


def _convert_rope(config: Fields, head_size: int) -> Converted:
    section = rope.rope_section(config)
    # The last two are what LongRoPE was called in the first of these models.
    kind = rope.rope_kind(section, "default", "longrope", "su", "yarn")
    size = rope.turned_size(config, section, head_size)
    return rope.convert_rope(config, section, size, kind if kind == "default" else "longrope")


def _convert(config: Fields, tensors: Tensors) -> Converted:
    config.assume(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    config.ignore("original_max_position_embeddings")
    config.choice("full_attn_mod", 1)
    settings, renamed = convert_decoder(config, tensors, HALVES_NAMES | _NAMES, _convert_rope)
    if config.get("sliding_window") is not None:
        settings["attention.sliding_window"] = config.count("sliding_window", limit=MAX_CONTEXT)
    return settings, renamed


def _feed_forward(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
    gate, up = graph.linear_parts(x, f"{block}.ffn_up", [settings.count("feed_forward_length")] * 2)
    hidden = graph.multiply(graph.activation(gate, "silu"), up)
    return graph.linear(hidden, f"{block}.ffn_down", x.width)


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    attention = blocks.RotaryAttention(halves=True, partial=True)
    return blocks.decoder(graph, settings, _feed_forward, attention)


PHI3 = Family("phi3", _convert, _logits, own_code="modeling_phi3.Phi3ForCausalLM")
