"""Attention whose heads are of one shape in layers with a window, and of another in the rest.

Layers without a window may take their keys for values too. The last layers may have no keys and
values at all, and then reuse those of the last layer of their type that has any.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fucina.errors import FormatError, UnsupportedError
from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Heads, Node
from fucina.llm.families import blocks, gemma, rope
from fucina.llm.families.fields import Fields


def full_heads(config: Fields, sliding: list[bool]) -> tuple[int, int]:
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


def convert_heads(config: Fields, sliding: list[bool]) -> dict[str, Any]:
    count, size = full_heads(config, sliding)
    counts = np.where(sliding, config.count("num_key_value_heads"), count)
    settings: dict[str, Any] = {"attention.head_count_kv": counts.astype(np.int32)}
    for key in ("attention.key_length", "attention.value_length"):
        settings |= {key: size, f"{key}_swa": config.count("head_dim")}
    return settings


def check_values(config: Fields, sliding: list[bool], tensors: Collection[str]) -> None:
    """GGUF tells by a missing matrix that keys serve as values, so the config must agree."""
    keys_are_values = config.flag("attention_k_eq_v", False)
    shared = config.count("num_kv_shared_layers", 0, least=0)
    for layer, slides in enumerate(sliding[: len(sliding) - shared]):
        if (f"blk.{layer}.attn_v.weight" in tensors) == (keys_are_values and not slides):
            raise FormatError(
                f"{config.origin}: 'attention_k_eq_v' is {str(keys_are_values).lower()}, "
                f"which contradicts whether layer {layer} has a v_proj."
            )


@dataclass
class MixedAttention:
    """Builds one model's attention, a layer at a time and in order."""

    graph: GraphBuilder
    settings: Fields
    kept: dict[bool, tuple[Node, Node]] = field(default_factory=dict)
    """The latest keys and values, by whether their layer has a window."""

    def __post_init__(self) -> None:
        self.settings.choice("attention.causal", True)
        # Files have these even where no layer has a window.
        self.settings.ignore("attention.key_length_swa", "attention.value_length_swa")
        self.settings.ignore("rope.freq_base_swa", "rope.dimension_count_swa")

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
