"""What Gemma 3 and Gemma 4 have in common."""

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node, Rope
from fucina.llm.families import blocks, rope
from fucina.llm.families.config import GATED_NAMES, HALVES_NAMES, HEAD_NORM_NAMES
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import Target

# The configs of multimodal checkpoints leave out every setting that has its default.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
NAMES: dict[str, Target] = {
    **HALVES_NAMES,
    **HEAD_NORM_NAMES,
    **GATED_NAMES,
    "layers.N.post_attention_layernorm": "blk.N.post_attention_norm",
    "layers.N.pre_feedforward_layernorm": "blk.N.ffn_norm",
    "layers.N.post_feedforward_layernorm": "blk.N.post_ffw_norm",
}
_CAP = "final_logit_softcapping"


def rope_sections(config: Fields, local_base: float) -> tuple[Fields, float]:
    """Return the rotary settings of layers without a window, and the base of the others."""
    both = config.section("rope_parameters")
    full, local = both.section("full_attention"), both.section("sliding_attention")
    rope.rope_kind(local, "default")
    local.choice("partial_rotary_factor", 1.0)
    base = local.number("rope_theta", local_base)
    both.refuse(both.unread())
    local.refuse(local.unread())
    return full, base


def convert_cap(config: Fields) -> dict[str, float]:
    return {_CAP: config.number(_CAP)} if config.get(_CAP) is not None else {}


def local_rope(settings: Fields, head_size: int) -> Rope:
    """Layers with a window have a base of their own, and no scaling."""
    settings.choice("rope.dimension_count_swa", head_size)
    return Rope(settings.number("rope.freq_base_swa", 1e4), head_size, head_size, halves=True)


def embed(graph: GraphBuilder, settings: Fields) -> Node:
    x = blocks.embed(graph, settings)
    return graph.scale(x, x.width**0.5)


def turn(graph: GraphBuilder, settings: Fields, x: Node, norm: str, positions: Rope) -> Node:
    normed = graph.head_norm(x, norm, positions.head_size, blocks.epsilon(settings))
    return graph.rotary(normed, positions)


def head(graph: GraphBuilder, settings: Fields, x: Node) -> Node:
    logits = blocks.head(graph, settings, blocks.norm(graph, settings, x, "output_norm"))
    return graph.soft_cap(logits, settings.number(_CAP)) if settings.get(_CAP) else logits
