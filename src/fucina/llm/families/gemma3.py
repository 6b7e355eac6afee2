"""Gemma 3: a norm on each side of each branch, and five layers with a window to one without."""

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks, gemma, rope
from fucina.llm.families.config import convert_decoder, convert_windows
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import mapped

_DEFAULTS = {
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "sliding_window": 4096,
    "rope_theta": 1e6,
}
_PERIOD = 6


def _usual_scale(settings: Fields) -> float:
    """GGUF has no key for the scale of attention. Its readers know the 27B model by its depth."""
    heads, width = blocks.attention_heads(settings), settings.count("embedding_length")
    size = width // heads.query if settings.get("block_count") == 62 else heads.size
    return float(size**-0.5)


def _convert_rope(config: Fields, head_size: int) -> Converted:
    full, local_base = gemma.rope_sections(config, config.number("rope_local_base_freq", 1e4))
    section = config.section("rope_scaling") if config.get("rope_scaling") else full
    section.choice("partial_rotary_factor", 1.0)
    section.assume(rope_theta=full.number("rope_theta", config.number("rope_theta")))
    kind = rope.rope_kind(section, "default", "linear")
    settings, derived = rope.convert_rope(config, section, head_size, kind)
    return settings | {"rope.freq_base_swa": local_base}, derived


def _convert(config: Fields, tensors: Tensors) -> Converted:
    config.assume(**gemma.DEFAULTS | _DEFAULTS)
    settings, renamed = convert_decoder(
        config, tensors, gemma.NAMES, _convert_rope, activation="gelu_tanh"
    )
    period = config.count("sliding_window_pattern", _PERIOD)
    settings |= convert_windows(config, lambda layer: (layer + 1) % period > 0)
    # A checkpoint's norms multiply by one more than their weights. Any other scale of attention
    # than the usual one goes into the queries' norm.
    usual = _usual_scale(Fields(settings, config.origin))
    excess = config.number("query_pre_attn_scalar", 256) ** -0.5 / usual
    for name, tensor in renamed.items():
        if name.endswith("attn_q_norm.weight"):
            renamed[name] = mapped(lambda weight: (weight + 1) * excess)(tensor)
        elif name.endswith("norm.weight"):
            renamed[name] = mapped(lambda weight: weight + 1)(tensor)
    return settings | gemma.convert_cap(config), renamed


def _convert_multimodal(config: Fields, tensors: Tensors) -> Converted:
    config.replace("final_logit_softcapping", None)  # transformers applies none in these.
    return _convert(config, tensors)


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    heads, names = blocks.attention_heads(settings), blocks.blocks(settings)
    width, hidden = settings.count("embedding_length"), settings.count("feed_forward_length")
    scale = _usual_scale(settings)
    far = rope.read_rope(graph, settings, heads.size, halves=True)
    near = gemma.local_rope(settings, heads.size)

    x = gemma.embed(graph, settings)
    for block, window in zip(names, blocks.windows(settings, _PERIOD), strict=True):
        h = blocks.norm(graph, settings, x, f"{block}.attn_norm")
        q, k, v = blocks.project(graph, h, block, heads)
        q = gemma.turn(graph, settings, q, f"{block}.attn_q_norm", near if window else far)
        k = gemma.turn(graph, settings, k, f"{block}.attn_k_norm", near if window else far)
        h = graph.attention(q, k, v, heads, scale, window)
        h = graph.linear(h, f"{block}.attn_output", width)
        x = graph.add(x, blocks.norm(graph, settings, h, f"{block}.post_attention_norm"))
        h = blocks.norm(graph, settings, x, f"{block}.ffn_norm")
        h = blocks.gated_network(graph, h, f"{block}.ffn_{{}}", hidden, "gelu_tanh")
        x = graph.add(x, blocks.norm(graph, settings, h, f"{block}.post_ffw_norm"))
    return gemma.head(graph, settings, x)


GEMMA3 = Family("gemma3", _convert, _logits)
MULTIMODAL = Family(
    "gemma3", _convert_multimodal, _logits, ("vision_tower", "multi_modal_projector")
)
