"""Qwen3 and Qwen3 MoE: Llama's decoder with a norm on each head's query and key."""

from functools import partial

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks
from fucina.llm.families.config import (
    GATED_NAMES,
    HALVES_NAMES,
    HEAD_NORM_NAMES,
    convert_decoder,
    expert_names,
)
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import stack_experts

_ATTENTION_NAMES = HALVES_NAMES | HEAD_NORM_NAMES
_EXPERT_NAMES = expert_names("layers.N.mlp.gate", "layers.N.mlp.experts")


def _convert(config: Fields, tensors: Tensors) -> Converted:
    config.assume(head_dim=128)
    return convert_decoder(config, tensors, _ATTENTION_NAMES | GATED_NAMES)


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
    attention = blocks.RotaryAttention(halves=True, head_norms=True)
    return blocks.decoder(graph, settings, feed_forward, attention)


QWEN3 = Family("qwen3", _convert, partial(_logits, blocks.gated_feed_forward))
QWEN3_MOE = Family("qwen3moe", _convert_moe, partial(_logits, blocks.routed_experts))
