"""Gemma 4: Gemma 3's layers, with larger heads where there is no window.

Each size adds some of these: embeddings for each layer, keys and values shared between layers,
keys that serve as values, and experts beside the dense network.
"""

from functools import partial
from typing import Any

import numpy as np

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks, gemma, layer_embeddings, mixed_attention, rope
from fucina.llm.families.config import convert_decoder, expert_names, layers_of_kind
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import MAX_CONTEXT, Fields
from fucina.llm.families.tensors import Target, constant, stack_experts

_DEFAULTS = {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        }
    },
}
_NAMES: dict[str, Target] = {
    **gemma.NAMES,
    **layer_embeddings.NAMES,
    **expert_names("layers.N.router.proj", "layers.N.experts"),
    "layers.N.layer_scalar": "blk.N.layer_output_scale",
    "layers.N.router.scale": "blk.N.ffn_gate_inp.scale",
    "layers.N.router.per_expert_scale": "blk.N.ffn_down_exps.scale",
    "layers.N.pre_feedforward_layernorm_2": "blk.N.pre_ffw_norm_2",
    "layers.N.post_feedforward_layernorm_1": "blk.N.post_ffw_norm_1",
    "layers.N.post_feedforward_layernorm_2": "blk.N.post_ffw_norm_2",
}
_PERIOD = 6
_STILL = 1e30  # GGUF's divisor for a pair that does not turn.


def _convert_rope(size: int, config: Fields, local_size: int) -> Converted:
    full, local_base = gemma.rope_sections(config, 1e4)
    turning = size // 2
    if rope.rope_kind(full, "default", "proportional") == "proportional":
        turning = int(full.number("partial_rotary_factor", 1.0) * size // 2)
    full.assume(factor=1.0, rope_theta=1e6)
    settings, _ = rope.convert_rope(config, full, size, "linear")
    settings |= {"rope.freq_base_swa": local_base, "rope.dimension_count_swa": local_size}
    divisors = np.where(np.arange(size // 2) < turning, 1, _STILL)
    return settings, {"rope_freqs.weight": constant("the rotary settings", divisors)}


def _convert_layers(config: Fields, sliding: list[bool]) -> dict[str, Any]:
    shared = config.count("num_kv_shared_layers", 0, len(sliding) - 1, least=0)
    hidden = np.full(len(sliding), config.count("intermediate_size"), np.int32)
    hidden[len(sliding) - shared :] *= 1 + config.flag("use_double_wide_mlp", False)
    return {
        "feed_forward_length": hidden,
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": config.count("sliding_window", limit=MAX_CONTEXT),
        "attention.sliding_window_pattern": np.array(sliding),
    }


def _convert_experts(config: Fields) -> dict[str, int]:
    names = {
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    config.ignore(*names.values())
    enabled = config.flag("enable_moe_block", False)
    return {key: config.count(name) for key, name in names.items()} if enabled else {}


def _convert(defaults: dict[str, int], config: Fields, tensors: Tensors) -> Converted:
    config.assume(**gemma.DEFAULTS | _DEFAULTS | defaults)
    config.ignore("sliding_window_pattern")
    config.choice("use_bidirectional_attention", False, "vision")  # Text stays causal.
    sliding = layers_of_kind(config, "sliding_attention", lambda layer: (layer + 1) % _PERIOD > 0)
    sliding[-1] = False  # As in transformers, whatever the config says.
    convert_rope = partial(_convert_rope, mixed_attention.full_heads(config, sliding)[1])
    stacked = stack_experts(tensors, config.origin)
    settings, renamed = convert_decoder(config, stacked, _NAMES, convert_rope, "gelu_tanh")
    settings |= _convert_layers(config, sliding) | layer_embeddings.convert(config, renamed)
    settings |= mixed_attention.convert_heads(config, sliding) | _convert_experts(config)
    mixed_attention.check_values(config, sliding, renamed)
    return settings | gemma.convert_cap(config), renamed


def _feed_forward(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
    norm = partial(blocks.norm, graph, settings)
    widths = settings.counts("feed_forward_length", len(blocks.blocks(settings)))
    h, hidden = norm(x, f"{block}.ffn_norm"), widths[blocks.layer_of(block)]
    dense = blocks.gated_network(graph, h, f"{block}.ffn_{{}}", hidden, "gelu_tanh")
    if not settings.get("expert_count"):
        settings.ignore("expert_used_count", "expert_feed_forward_length")
        return dense
    h = norm(x, f"{block}.pre_ffw_norm_2")
    routed_by = graph.scale(norm(x, f"{block}.ffn_gate_inp.scale"), x.width**-0.5)
    mixed = blocks.routed_experts(graph, settings, h, block, "gelu_tanh", routed_by)
    dense = norm(dense, f"{block}.post_ffw_norm_1")
    return graph.add(dense, norm(mixed, f"{block}.post_ffw_norm_2"))


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    norm = partial(blocks.norm, graph, settings)
    attention = mixed_attention.MixedAttention(graph, settings)
    x = gemma.embed(graph, settings)
    embeddings = layer_embeddings.embed(graph, settings, x)
    windows = blocks.windows(settings, _PERIOD)
    for block, window in zip(blocks.blocks(settings), windows, strict=True):
        h = attention(norm(x, f"{block}.attn_norm"), block, window)
        x = graph.add(x, norm(h, f"{block}.post_attention_norm"))
        x = graph.add(x, norm(_feed_forward(graph, settings, x, block), f"{block}.post_ffw_norm"))
        if embeddings:
            x = graph.add(x, layer_embeddings.branch(graph, settings, x, block, embeddings))
        if graph.has(f"{block}.layer_output_scale"):
            x = graph.scale_by(x, f"{block}.layer_output_scale")
    return gemma.head(graph, settings, x)


_OTHER_PARTS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_PLAIN = {"sliding_window": 512, "hidden_size_per_layer_input": 256}
_UNIFIED = {"sliding_window": 1024, "max_position_embeddings": 262144}
GEMMA4 = Family("gemma4", partial(_convert, _PLAIN), _logits, _OTHER_PARTS)
GEMMA4_UNIFIED = Family("gemma4", partial(_convert, _UNIFIED), _logits, _OTHER_PARTS)
