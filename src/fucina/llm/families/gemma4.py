"""Gemma 4: Gemma 3's layers, with larger heads where there is no window.

Each size adds some of these: embeddings for each layer, keys and values shared between layers,
keys that serve as values, and experts beside the dense network.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fucina.errors import FormatError, UnsupportedError
from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Heads, Node
from fucina.llm.families import blocks, gemma, rope
from fucina.llm.families.config import convert_decoder, expert_names, layers_of_kind
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import MAX_BLOCKS, MAX_CONTEXT, Fields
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
    **expert_names("layers.N.router.proj", "layers.N.experts"),
    "layers.N.layer_scalar": "blk.N.layer_output_scale",
    "layers.N.router.scale": "blk.N.ffn_gate_inp.scale",
    "layers.N.router.per_expert_scale": "blk.N.ffn_down_exps.scale",
    "layers.N.pre_feedforward_layernorm_2": "blk.N.pre_ffw_norm_2",
    "layers.N.post_feedforward_layernorm_1": "blk.N.post_ffw_norm_1",
    "layers.N.post_feedforward_layernorm_2": "blk.N.post_ffw_norm_2",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "layers.N.per_layer_input_gate": "blk.N.inp_gate",
    "layers.N.per_layer_projection": "blk.N.proj",
    "layers.N.post_per_layer_input_norm": "blk.N.post_norm",
}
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


def _full_heads(config: Fields, sliding: list[bool]) -> tuple[int, int]:
    """Return the number and size of the key heads in layers without a window."""
    count, size = config.count("num_key_value_heads"), config.count("head_dim")
    older = config.count("num_global_key_value_heads", count), config.count("global_head_dim", 512)
    if "per_layer_config" not in config:
        return older if config.flag("attention_k_eq_v", False) else (count, older[1])
    overrides, shapes = config.section("per_layer_config"), {}
    for name in overrides.unread():
        layer = overrides.section(name)
        shapes[name.lstrip("0") or "0"] = (
            layer.count("num_key_value_heads", count),
            layer.count("head_dim", size),
        )
        layer.refuse(layer.unread())
    each = [shapes.get(str(layer), (count, size)) for layer in range(len(sliding))]
    if each != [(count, size) if slides else each[-1] for slides in sliding]:
        raise UnsupportedError(
            f"{config.origin}: 'per_layer_config' gives layers of one type different heads, "
            "which fucina cannot compute."
        )
    return each[-1]


def _convert_layers(
    config: Fields, sliding: list[bool], full_heads: tuple[int, int]
) -> dict[str, Any]:
    shared = config.count("num_kv_shared_layers", 0, len(sliding) - 1, least=0)
    hidden = np.full(len(sliding), config.count("intermediate_size"), np.int32)
    hidden[len(sliding) - shared :] *= 1 + config.flag("use_double_wide_mlp", False)
    kv_heads = np.where(sliding, config.count("num_key_value_heads"), full_heads[0])
    settings = {
        "feed_forward_length": hidden,
        "attention.head_count_kv": kv_heads.astype(np.int32),
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": config.count("sliding_window", limit=MAX_CONTEXT),
        "attention.sliding_window_pattern": np.array(sliding),
        "embedding_length_per_layer_input": config.count("hidden_size_per_layer_input", 0, least=0),
    }
    for key in ("attention.key_length", "attention.value_length"):
        settings |= {key: full_heads[1], f"{key}_swa": config.count("head_dim")}
    config.ignore("num_experts", "top_k_experts", "moe_intermediate_size")
    if config.flag("enable_moe_block", False):
        settings["expert_count"] = config.count("num_experts")
        settings["expert_used_count"] = config.count("top_k_experts")
        settings["expert_feed_forward_length"] = config.count("moe_intermediate_size")
    return settings


def _convert(defaults: dict[str, int], config: Fields, tensors: Tensors) -> Converted:
    config.assume(**gemma.DEFAULTS | _DEFAULTS | defaults)
    config.ignore("sliding_window_pattern")
    config.choice("use_bidirectional_attention", False, "vision")  # Text stays causal.
    layers = config.count("num_hidden_layers", limit=MAX_BLOCKS)
    # transformers takes away the last layer's window, whatever the config says.
    sliding = layers_of_kind(config, "sliding_attention", lambda layer: layer % 6 < 5)[:-1]
    sliding.append(False)
    heads = _full_heads(config, sliding)
    settings, renamed = convert_decoder(
        config,
        stack_experts(tensors, config.origin),
        _NAMES,
        partial(_convert_rope, heads[1]),
        activation="gelu_tanh",
    )
    settings |= _convert_layers(config, sliding, heads) | gemma.convert_cap(config)

    keys_are_values = config.flag("attention_k_eq_v", False)
    for layer in range(layers - settings["attention.shared_kv_layers"]):
        if (f"blk.{layer}.attn_v.weight" in renamed) == (keys_are_values and not sliding[layer]):
            raise FormatError(
                f"{config.origin}: 'attention_k_eq_v' is {str(keys_are_values).lower()}, "
                f"which contradicts whether layer {layer} has a v_proj."
            )
    # No token reaches the rows of this table that are past the vocabulary.
    config.ignore("vocab_size_per_layer_input")
    if table := renamed.get("per_layer_token_embd.weight"):
        rows = min(table.shape[0], settings["vocab_size"])
        renamed["per_layer_token_embd.weight"] = replace(table, shape=(rows, *table.shape[1:]))
    return settings, renamed


@dataclass
class _Attention:
    """The last layers reuse the keys and values of the last layer of their type that has any."""

    graph: GraphBuilder
    settings: Fields
    kept: dict[bool, tuple[Node, Node]] = field(default_factory=dict)

    def __call__(self, x: Node, block: str, window: int) -> Node:
        graph, settings, layer = self.graph, self.settings, blocks.layer_of(block)
        layers, suffix = len(blocks.blocks(settings)), "_swa" if window else ""
        size = settings.count(f"attention.key_length{suffix}")
        settings.choice(f"attention.value_length{suffix}", size)
        kv = settings.counts("attention.head_count_kv", layers)[layer]
        heads = Heads(settings.count("attention.head_count"), kv, size)
        positions = (
            gemma.local_rope(settings, size)
            if window
            else rope.read_rope(graph, settings, size, halves=True)
        )
        if layer >= layers - settings.count("attention.shared_kv_layers", 0, least=0):
            if bool(window) not in self.kept:
                raise settings.invalid(
                    "attention.shared_kv_layers", "few enough to leave a layer of each type"
                )
            graph.pass_over(f"{block}.attn_k", f"{block}.attn_k_norm", f"{block}.attn_v")
            q = graph.linear(x, f"{block}.attn_q", heads.query * size)
        else:
            own_values = graph.has(f"{block}.attn_v") or graph.has(f"{block}.attn_qkv")
            q, k, v = blocks.project(graph, x, block, heads, own_values)
            k = gemma.turn(graph, settings, k, f"{block}.attn_k_norm", positions)
            self.kept[bool(window)] = k, graph.head_norm(v, None, size, blocks.epsilon(settings))
        q = gemma.turn(graph, settings, q, f"{block}.attn_q_norm", positions)
        attended = graph.attention(q, *self.kept[bool(window)], heads, 1.0, window)
        return graph.linear(attended, f"{block}.attn_output", x.width)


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
    return graph.add(
        norm(dense, f"{block}.post_ffw_norm_1"), norm(mixed, f"{block}.post_ffw_norm_2")
    )


def _layer_inputs(graph: GraphBuilder, settings: Fields, x: Node, size: int) -> Node:
    """Return the embeddings of all layers, side by side."""
    width = size * len(blocks.blocks(settings))
    own = graph.embed("per_layer_token_embd", settings.count("vocab_size"), width)
    own = graph.scale(own, size**0.5)
    derived = graph.scale(graph.linear(x, "per_layer_model_proj", width), x.width**-0.5)
    derived = graph.head_norm(derived, "per_layer_proj_norm", size, blocks.epsilon(settings))
    return graph.scale(graph.add(own, derived), 0.5**0.5)


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    norm, attention = partial(blocks.norm, graph, settings), _Attention(graph, settings)
    settings.ignore(
        "attention.key_length_swa",
        "attention.value_length_swa",
        "rope.freq_base_swa",
        "rope.dimension_count_swa",
    )
    settings.choice("attention.causal", True)
    x = gemma.embed(graph, settings)
    size = settings.count("embedding_length_per_layer_input", 0, least=0)
    inputs = _layer_inputs(graph, settings, x, size) if size else None
    for block, window in zip(blocks.blocks(settings), blocks.windows(settings, 6), strict=True):
        h = attention(norm(x, f"{block}.attn_norm"), block, window)
        x = graph.add(x, norm(h, f"{block}.post_attention_norm"))
        x = graph.add(x, norm(_feed_forward(graph, settings, x, block), f"{block}.post_ffw_norm"))
        if inputs:
            gate = graph.activation(graph.linear(x, f"{block}.inp_gate", size), "gelu_tanh")
            h = graph.multiply(gate, graph.slice(inputs, blocks.layer_of(block) * size, size))
            x = graph.add(x, norm(graph.linear(h, f"{block}.proj", x.width), f"{block}.post_norm"))
        if graph.has(f"{block}.layer_output_scale"):
            x = graph.scale_by(x, f"{block}.layer_output_scale")
    return gemma.head(graph, settings, x)


_OTHER_PARTS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_PLAIN = {"sliding_window": 512, "hidden_size_per_layer_input": 256}
_UNIFIED = {"sliding_window": 1024, "max_position_embeddings": 262144}
GEMMA4 = Family("gemma4", partial(_convert, _PLAIN), _logits, _OTHER_PARTS)
GEMMA4_UNIFIED = Family("gemma4", partial(_convert, _UNIFIED), _logits, _OTHER_PARTS)
