"""Llama; Mistral, which adds a window; and Mixtral, which adds experts. GGUF calls all `llama`."""

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks
from fucina.llm.families.config import GATED_NAMES, convert_decoder, expert_names
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import MAX_CONTEXT, Fields
from fucina.llm.families.tensors import Target, stack_experts

_EXPERT_NAMES: dict[str, Target] = {
    "layers.N.block_sparse_moe.gate": "blk.N.ffn_gate_inp",
    "layers.N.block_sparse_moe.experts.w1": "blk.N.ffn_gate_exps",
    "layers.N.block_sparse_moe.experts.w3": "blk.N.ffn_up_exps",
    "layers.N.block_sparse_moe.experts.w2": "blk.N.ffn_down_exps",
    # The same, as transformers 5 names them.
    **expert_names("layers.N.mlp.gate", "layers.N.mlp.experts"),
}


def _convert(config: Fields, tensors: Tensors) -> Converted:
    return convert_decoder(config, tensors, GATED_NAMES)


def _convert_mistral(config: Fields, tensors: Tensors) -> Converted:
    settings, renamed = _convert(config, tensors)
    # Here null means no window, while a config that is silent means the first Mistral's.
    if "sliding_window" not in config or config.get("sliding_window") is not None:
        settings["attention.sliding_window"] = config.count("sliding_window", 4096, MAX_CONTEXT)
    return settings, renamed


def _convert_mixtral(config: Fields, tensors: Tensors) -> Converted:
    config.assume(rope_theta=1e6, rms_norm_eps=1e-5, max_position_embeddings=131072)
    config.ignore("router_jitter_noise")  # It acts in training only.
    stacked = stack_experts(tensors, config.origin)
    settings, renamed = convert_decoder(config, stacked, _EXPERT_NAMES)
    if config.get("sliding_window") is not None:
        settings["attention.sliding_window"] = config.count("sliding_window", limit=MAX_CONTEXT)
    settings["expert_count"] = config.count("num_local_experts", config.count("num_experts", 8))
    settings["expert_used_count"] = config.count("num_experts_per_tok", 2)
    return settings, renamed


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    settings.choice("tensor_data_layout", "Meta AI original pth")
    if settings.get("expert_count"):
        return blocks.decoder(graph, settings, blocks.routed_experts)
    return blocks.decoder(graph, settings, blocks.gated_feed_forward)


LLAMA = Family("llama", _convert, _logits, tokenizer_by_class=True)
MISTRAL = Family("llama", _convert_mistral, _logits)
MIXTRAL = Family("llama", _convert_mixtral, _logits)
