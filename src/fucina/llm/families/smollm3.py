"""SmolLM3: Llama's decoder, in which every fourth layer has no rotary positions."""

import numpy as np

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks
from fucina.llm.families.config import GATED_NAMES, convert_decoder, convert_windows
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import Fields

_PERIOD = 4


def _convert(config: Fields, tensors: Tensors) -> Converted:
    config.assume(rope_theta=2e6, max_position_embeddings=32768, tie_word_embeddings=True)
    settings, renamed = convert_decoder(config, tensors, GATED_NAMES)
    # In spite of its name, this list has a 1 for each layer that does have rotary positions.
    period = config.count("no_rope_layer_interval", _PERIOD)
    turned = config.pattern("no_rope_layers", settings["block_count"], period)
    settings["attention.rope_pattern"] = np.array(turned)
    if config.flag("use_sliding_window", False) and config.get("sliding_window"):
        settings |= convert_windows(config, lambda layer: not turned[layer])
    config.ignore("sliding_window", "max_window_layers")
    return settings, renamed


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    attention = blocks.RotaryAttention(rope_period=_PERIOD)
    return blocks.decoder(graph, settings, blocks.gated_feed_forward, attention)


SMOLLM3 = Family("smollm3", _convert, _logits)
