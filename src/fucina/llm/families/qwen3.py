"""Qwen3 and Qwen3 MoE: Llama's decoder with a norm on each head's query and key."""

from functools import partial

from fucina.llm.compiler.graph import GraphBuilder, Node
from fucina.llm.families import blocks
from fucina.llm.families.config import GATED_NAMES, convert_decoder
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import Target, expert_half, stack_experts

# GGUF keeps these queries and keys in the checkpoint's order, where Llama's are paired.
_ATTENTION_NAMES: dict[str, Target] = {
    "layers.N.self_attn.q_proj": "blk.N.attn_q",
    "layers.N.self_attn.k_proj": "blk.N.attn_k",
    "layers.N.self_attn.q_norm": "blk.N.attn_q_norm",
    "layers.N.self_attn.k_norm": "blk.N.attn_k_norm",
}
_EXPERT_NAMES: dict[str, Target] = {
    "layers.N.mlp.gate": "blk.N.ffn_gate_inp",
    "layers.N.mlp.experts.gate_proj": "blk.N.ffn_gate_exps",
    "layers.N.mlp.experts.up_proj": "blk.N.ffn_up_exps",
    "layers.N.mlp.experts.down_proj": "blk.N.ffn_down_exps",
    "layers.N.mlp.experts.gate_up_proj": {
        "blk.N.ffn_gate_exps": expert_half(0),
        "blk.N.ffn_up_exps": expert_half(1),
    },
}


def _convert(config: Fields, tensors: Tensors) -> Converted:
    return convert_decoder(config, tensors, _ATTENTION_NAMES | GATED_NAMES, default_head_size=128)


def _convert_moe(config: Fields, tensors: Tensors) -> Converted:
    config.choice("decoder_sparse_step", 1)
    config.choice("mlp_only_layers", [])
    # GGUF has no key for this, so its readers always rescale the chosen experts' shares.
    config.choice("norm_topk_prob", True)
    if config.get("norm_topk_prob") is None:  # transformers would take it to be false.
        raise config.invalid("norm_topk_prob", "true")
    stacked = stack_experts(tensors, config.origin)
    settings, renamed = convert_decoder(config, stacked, _ATTENTION_NAMES | _EXPERT_NAMES)
    settings["expert_count"] = config.count("num_local_experts", config.count("num_experts", 128))
    settings["expert_used_count"] = config.count("num_experts_per_tok", 8)
    settings["expert_feed_forward_length"] = config.count("moe_intermediate_size", 768)
    return settings, renamed


def _logits(feed_forward: blocks.Branch, graph: GraphBuilder, settings: Fields) -> Node:
    attention = partial(blocks.rotary_attention, halves=True, head_norms=True)
    return blocks.decoder(graph, settings, feed_forward, blocks.Multipliers(), attention)


QWEN3 = Family("qwen3", _convert, partial(_logits, blocks.gated_feed_forward))
QWEN3_MOE = Family("qwen3moe", _convert_moe, partial(_logits, blocks.routed_experts))
