"""Granite and Granite MoE: Llama's decoder with four multipliers, dense or with experts."""

from functools import partial

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks
from fucina.llm.families.config import GATE_AND_UP, GATED_NAMES, convert_decoder
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import Target

_EXPERT_NAMES: dict[str, Target] = {
    "layers.N.block_sparse_moe.router.layer": "blk.N.ffn_gate_inp",
    "layers.N.block_sparse_moe.input_linear": GATE_AND_UP,
    "layers.N.block_sparse_moe.output_linear": "blk.N.ffn_down_exps",
    # The same three, as transformers 5 names them.
    "layers.N.block_sparse_moe.router": "blk.N.ffn_gate_inp",
    "layers.N.block_sparse_moe.experts.gate_up_proj": GATE_AND_UP,
    "layers.N.block_sparse_moe.experts.down_proj": "blk.N.ffn_down_exps",
}


def _multipliers(config: Fields) -> dict[str, float]:
    return {
        "attention.scale": config.number("attention_multiplier", 1.0),
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "logit_scale": config.number("logits_scaling", 1.0),
    }


def _convert(config: Fields, tensors: Tensors) -> Converted:
    settings, renamed = convert_decoder(config, tensors, GATED_NAMES)
    return settings | _multipliers(config), renamed


def _convert_moe(config: Fields, tensors: Tensors) -> Converted:
    settings, renamed = convert_decoder(config, tensors, _EXPERT_NAMES)
    config.choice("activation_function", "silu")
    settings["expert_count"] = config.count("num_local_experts", 8)
    settings["expert_used_count"] = config.count("num_experts_per_tok", 2)
    return settings | _multipliers(config), renamed


def _logits(feed_forward: blocks.Branch, graph: GraphBuilder, settings: Fields) -> Node:
    # In Granite's files, llama.cpp takes this key as the switch for rotary positions.
    settings.choice("rope.scaling.finetuned", True)
    multipliers = blocks.Multipliers(
        embedding=settings.number("embedding_scale", 1.0),
        residual=settings.number("residual_scale", 1.0),
        logits=1 / settings.number("logit_scale"),
    )
    return blocks.decoder(graph, settings, feed_forward, multipliers=multipliers)


GRANITE = Family("granite", _convert, partial(_logits, blocks.gated_feed_forward))
GRANITE_MOE = Family("granitemoe", _convert_moe, partial(_logits, blocks.routed_experts))
