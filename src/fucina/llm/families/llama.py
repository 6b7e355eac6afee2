"""Llama, and Mistral, which is Llama with a sliding window. GGUF calls both `llama`."""

from fucina.llm.compiler.graph import GraphBuilder, Node
from fucina.llm.families import blocks
from fucina.llm.families.config import GATED_NAMES, convert_decoder
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import MAX_CONTEXT, Fields


def _convert(config: Fields, tensors: Tensors) -> Converted:
    return convert_decoder(config, tensors, GATED_NAMES)


def _convert_mistral(config: Fields, tensors: Tensors) -> Converted:
    settings, renamed = _convert(config, tensors)
    # Here null means no window, while a config that is silent means the first Mistral's.
    if "sliding_window" not in config or config.get("sliding_window") is not None:
        settings["attention.sliding_window"] = config.count("sliding_window", 4096, MAX_CONTEXT)
    return settings, renamed


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    settings.choice("expert_count", 0)
    settings.choice("tensor_data_layout", "Meta AI original pth")
    return blocks.decoder(graph, settings, blocks.gated_feed_forward, blocks.Multipliers())


LLAMA = Family("llama", _convert, _logits)
MISTRAL = Family("llama", _convert_mistral, _logits)
