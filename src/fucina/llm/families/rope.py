"""Rotary positions and their scaling: from config.json to GGUF's keys, and on to a graph."""

import math
from typing import Any

import numpy as np

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Rope, Vector, Yarn
from fucina.llm.families.family import Converted
from fucina.llm.families.fields import MAX_CONTEXT, Fields
from fucina.llm.families.tensors import Tensor, constant

_ORIGINAL = "original_max_position_embeddings"
_ORIGINAL_KEY = "rope.scaling.original_context_length"


def rope_section(config: Fields) -> Fields:
    """Read either spelling. Where a config has both, the older one decides, as in transformers."""
    config.ignore("rope_parameters")
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def rope_kind(rope: Fields, *supported: str) -> str:
    rope.ignore("type")
    return str(rope.choice("rope_type" if "rope_type" in rope else "type", *supported))


def turned_size(config: Fields, rope: Fields, head_size: int) -> int:
    """Return how many elements of a head turn, in a family that may leave some as they are."""
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    size = int(head_size * share)
    if size % 2 or not 2 <= size <= head_size:
        stated = rope if "partial_rotary_factor" in rope else config
        raise stated.invalid("partial_rotary_factor", f"whole pairs of a head's {head_size}")
    return size


def convert_whole_heads(config: Fields, head_size: int) -> Converted:
    rope = rope_section(config)
    config.choice("partial_rotary_factor", 1.0)
    rope.choice("partial_rotary_factor", 1.0)
    return convert_rope(config, rope, head_size)


def convert_rope(config: Fields, rope: Fields, size: int, kind: str = "") -> Converted:
    """Convert a section of rotary settings. A family may have read its `kind` in its own way."""
    base = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    settings: dict[str, Any] = {"rope.dimension_count": size, "rope.freq_base": base}
    derived = {}
    match kind or rope_kind(rope, "default", "linear", "llama3", "yarn", "longrope"):
        case "linear":
            settings["rope.scaling.type"] = "linear"
            settings["rope.scaling.factor"] = rope.number("factor")
        case "llama3":
            derived["rope_freqs.weight"] = _divisors_by_wavelength(config, rope, base, size)
        case "yarn":
            settings |= _convert_yarn(config, rope)
        case "longrope":
            settings |= _convert_long_rope(config, rope)
            for name in ("short", "long"):
                factors = np.array(rope.numbers(f"{name}_factor", size // 2))
                derived[f"rope_factors_{name}.weight"] = constant(f"{name}_factor", factors)
    rope.ignore(_ORIGINAL)
    rope.refuse(rope.unread())
    return settings, derived


def _contexts(config: Fields, rope: Fields) -> tuple[int, int]:
    """Return the context that a model was first trained for, and the one that it states."""
    stated = config.count("max_position_embeddings", 2048, MAX_CONTEXT)
    return config.count(_ORIGINAL, rope.count(_ORIGINAL, stated, MAX_CONTEXT), MAX_CONTEXT), stated


def _divisors_by_wavelength(config: Fields, rope: Fields, base: float, size: int) -> Tensor:
    """Slow the pairs that made few turns in the original context, and blend those between."""
    factor = rope.number("factor")
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many <= few:
        raise rope.invalid("high_freq_factor", f"more than low_freq_factor, {few}")
    turns = _contexts(config, rope)[0] * base ** (-np.arange(0, size, 2) / size) / (2 * np.pi)
    kept = np.clip((turns - few) / (many - few), 0, 1)
    return constant("the rotary scaling", 1 / (kept + (1 - kept) / factor))


def _yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _convert_yarn(config: Fields, rope: Fields) -> dict[str, Any]:
    original, stated = _contexts(config, rope)
    factor = rope.number("factor", stated / original)
    magnitude = usual = _yarn_magnitude(factor)
    if all([rope.get("mscale"), rope.get("mscale_all_dim")]):
        magnitude = _yarn_magnitude(factor, rope.number("mscale"))
        magnitude /= _yarn_magnitude(factor, rope.number("mscale_all_dim"))
    return {
        # People switch YaRN on by adding its section, and leave the stated context as it was.
        "context_length": max(stated, min(int(original * factor), MAX_CONTEXT)),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        _ORIGINAL_KEY: original,
        "rope.scaling.attn_factor": rope.number("attention_factor", magnitude) / usual,
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", 32.0),
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", 1.0),
        "rope.scaling.yarn_truncate": rope.flag("truncate", True),
    }


def _convert_long_rope(config: Fields, rope: Fields) -> dict[str, Any]:
    original, stated = _contexts(config, rope)
    factor = max(rope.number("factor", stated / original), 1)
    magnitude = math.sqrt(1 + math.log(factor, max(original, 2)))
    return {
        "rope.scaling.type": "longrope",
        _ORIGINAL_KEY: original,
        "rope.scaling.attn_factor": rope.number("attention_factor", magnitude),
    }


def read_rope(
    graph: GraphBuilder, settings: Fields, head_size: int, halves: bool, partial: bool = False
) -> Rope:
    """Return the rotary positions that GGUF's settings describe."""
    if not partial:
        settings.choice("rope.dimension_count", head_size)
    size = settings.count("rope.dimension_count", head_size)
    base = settings.number("rope.freq_base", 10000.0)
    for_yarn = (f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate"))
    settings.ignore("rope.scaling.finetuned", *for_yarn)
    kind = settings.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
    # Older files have the second key. In both, zero stands for no scaling.
    factors = [name for name in ("rope.scaling.factor", "rope.scale_linear") if settings.get(name)]
    scale = settings.number(factors[0]) if factors and kind in ("linear", "yarn") else 1.0
    original = _ORIGINAL_KEY if settings.get(_ORIGINAL_KEY) else "context_length"
    magnitude, yarn = settings.number("rope.scaling.attn_factor", 1.0), None
    if kind == "yarn":
        if base <= 1:
            raise settings.invalid("rope.freq_base", "more than 1")
        settings.choice("rope.scaling.yarn_ext_factor", 1.0)
        magnitude *= settings.number("rope.scaling.yarn_attn_factor", _yarn_magnitude(scale))
        yarn = Yarn(
            settings.number("rope.scaling.yarn_beta_fast", 32.0),
            settings.number("rope.scaling.yarn_beta_slow", 1.0),
            settings.flag("rope.scaling.yarn_truncate", True),
        )
    short: Vector | None = None
    long: Vector | None = None
    if kind == "longrope" or graph.has("rope_factors_long"):
        short, long = (graph.vector(f"rope_factors_{n}", size // 2) for n in ("short", "long"))
    elif graph.has("rope_freqs"):
        short = graph.vector("rope_freqs", size // 2)
    context = settings.count(original, limit=MAX_CONTEXT)
    return Rope(base, size, head_size, scale, short, halves, magnitude, context, long, yarn)
