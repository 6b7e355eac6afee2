"""Qwen2 and Qwen2.5: Llama's decoder with biases on its queries, keys and values."""

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks
from fucina.llm.families.config import GATED_NAMES, HALVES_NAMES, convert_decoder, convert_windows
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import Fields


def _convert(config: Fields, tensors: Tensors) -> Converted:
    config.assume(attention_bias=True, max_position_embeddings=32768, sliding_window=4096)
    settings, renamed = convert_decoder(config, tensors, HALVES_NAMES | GATED_NAMES, biased="q|k|v")
    if config.flag("use_sliding_window", False):
        first = config.count("max_window_layers", 28, least=0)
        settings |= convert_windows(config, lambda layer: layer >= first)
    config.ignore("sliding_window", "max_window_layers")
    return settings, renamed


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    attention = blocks.RotaryAttention(halves=True)
    return blocks.decoder(graph, settings, blocks.gated_feed_forward, attention)


QWEN2 = Family("qwen2", _convert, _logits)
