"""The parts of config.json, and of a checkpoint's names, that several families share."""

import re
from typing import Any

import numpy as np

from fucina.errors import FormatError, UnsupportedError
from fucina.llm.families.family import Converted, Tensors
from fucina.llm.families.fields import MAX_BLOCKS, MAX_CONTEXT, Fields
from fucina.llm.families.tensors import Target, Tensor, constant, paired, rename

GATED_NAMES: dict[str, Target] = {
    "layers.N.mlp.gate_proj": "blk.N.ffn_gate",
    "layers.N.mlp.up_proj": "blk.N.ffn_up",
    "layers.N.mlp.down_proj": "blk.N.ffn_down",
}

# Configs gather notes from every tool that touches them, so an unknown field is not always a
# fault. It is one where its name speaks of a part of the model, and not of training or logging.
_MATHEMATICS = re.compile(
    r"rope|rotary|alibi|position|att(n|ention)|window|head|qk|norm|bias|expert|moe|rout"
    r"|scal(e|ing)|multiplier|cap(ping)?($|_)|clip|clamp|logit|(^|_)act(ivation)?($|_)|mlp|ffn"
    r"|residual|layer|embed|quant|lora|spars|causal|hidden|intermediate"
)
_BOOKKEEPING = re.compile(
    r"^_|^output_|^summary_|^use_flash|^(freeze|tune)_|drop|loss|_version$|_implementation$"
)


def convert_decoder(
    config: Fields, tensors: Tensors, own_names: dict[str, Target], default_head_size: int = 0
) -> Converted:
    """Convert a decoder with rotary attention and RMS norms, in transformers' usual names.

    `own_names` adds the feed-forward tensors, and replaces any of the others.
    """
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", default_head_size or width // heads)
    config.choice("hidden_act", "silu", "swish")
    config.choice("is_causal", True)
    rope, derived = _rope(config, head_size)
    settings = {
        "vocab_size": config.count("vocab_size"),
        "context_length": config.count("max_position_embeddings", 2048, MAX_CONTEXT),
        "embedding_length": width,
        "block_count": config.count("num_hidden_layers", limit=MAX_BLOCKS),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.count("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
    }
    names: dict[str, Target] = {
        "embed_tokens": "token_embd",
        "layers.N.input_layernorm": "blk.N.attn_norm",
        "layers.N.self_attn.q_proj": {"blk.N.attn_q": paired(head_size)},
        "layers.N.self_attn.k_proj": {"blk.N.attn_k": paired(head_size)},
        "layers.N.self_attn.v_proj": "blk.N.attn_v",
        "layers.N.self_attn.o_proj": "blk.N.attn_output",
        "layers.N.self_attn.rotary_emb.inv_freq": {},
        "layers.N.post_attention_layernorm": "blk.N.ffn_norm",
        "norm": "output_norm",
        "lm_head": "output",
    }
    renamed = rename(tensors, names | own_names, "model.", config.origin)
    _check_biases(config, "attention_bias", renamed, r"\.attn_(q|k|v|output)\.weight")
    _check_biases(config, "mlp_bias", renamed, r"\.ffn_(gate|up|down)\.weight")
    return settings | rope, tie_head(config, renamed, default=False) | derived


def tie_head(config: Fields, tensors: dict[str, Tensor], default: bool) -> dict[str, Tensor]:
    """In GGUF a model without a head uses its embeddings. A head that was saved is kept."""
    tied = config.flag("tie_word_embeddings", default)
    if not tied and "output.weight" not in tensors:
        raise FormatError(
            f"{config.origin}: 'tie_word_embeddings' is false, but the weights have no lm_head."
        )
    if tied and "token_embd.weight" not in tensors and "output.weight" in tensors:
        tensors["token_embd.weight"] = tensors.pop("output.weight")
    return tensors


def refuse_foreign_code(config: Fields) -> None:
    """Refuse checkpoints whose tensors mean something else than their family would take them to."""
    if config.get("quantization_config") or config.get("quantization"):
        raise UnsupportedError(
            f"{config.origin} has a 'quantization_config': its weights are already quantised by "
            "another tool. Use the model's original checkpoint (F32, F16 or BF16), or a GGUF file."
        )
    if "AutoModelForCausalLM" in config.section("auto_map"):
        raise UnsupportedError(
            f"{config.origin} has an 'auto_map': the model brings code of its own, which fucina "
            "does not run. If transformers' built-in model is right for it, remove that field."
        )


def refuse_unread(config: Fields, windowed: bool) -> None:
    """Refuse a field that the family has not read, if it may change the model's results."""
    if not windowed:
        # Some configs spell out that no layer has a window.
        kinds = config.get("layer_types", [])
        if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
            config.refuse(["layer_types"])
        if "use_sliding_window" in config and not config.choice("use_sliding_window", False):
            config.ignore("sliding_window", "max_window_layers")
    names = [name for name in config.unread() if not _BOOKKEEPING.search(name)]
    config.refuse([name for name in names if _MATHEMATICS.search(name)])


def _check_biases(config: Fields, flag: str, tensors: Tensors, matrices: str) -> None:
    biased = config.flag(flag, False)
    for name, tensor in tensors.items():
        if re.search(matrices, name) and (name.replace(".weight", ".bias") in tensors) != biased:
            raise FormatError(
                f"{config.origin}: {flag!r} is {str(biased).lower()}, "
                f"but {tensor.origin!r} has {'no' if biased else 'a'} bias."
            )


def _rope(config: Fields, head_size: int) -> Converted:
    """Read either spelling. Where a config has both, the older one decides, as in transformers."""
    config.ignore("rope_parameters")
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    config.choice("partial_rotary_factor", 1.0)
    rope.choice("partial_rotary_factor", 1.0)
    base = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    settings: dict[str, Any] = {"rope.dimension_count": head_size, "rope.freq_base": base}
    derived = {}
    kind = rope.choice(
        "rope_type" if "rope_type" in rope else "type", "default", "linear", "llama3"
    )
    if kind == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}
    elif kind == "llama3":
        derived["rope_freqs.weight"] = _divisors_by_wavelength(rope, base, head_size)
    rope.ignore("type", "original_max_position_embeddings")
    rope.refuse(rope.unread())
    return settings, derived


def _divisors_by_wavelength(rope: Fields, base: float, head_size: int) -> Tensor:
    """Slow the pairs that made few turns in the original context, and blend those between."""
    factor = rope.number("factor")
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many <= few:
        raise rope.invalid("high_freq_factor", f"more than low_freq_factor, {few}")
    context = rope.count("original_max_position_embeddings", limit=MAX_CONTEXT)
    turns = context * base ** (-np.arange(0, head_size, 2) / head_size) / (2 * np.pi)
    kept = np.clip((turns - few) / (many - few), 0, 1)
    return constant("the rotary scaling", 1 / (kept + (1 - kept) / factor))
