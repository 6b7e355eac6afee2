"""The parts of config.json, and of a checkpoint's names, that several families share."""

import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fucina.errors import FormatError, UnsupportedError
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import MAX_BLOCKS, MAX_CONTEXT, Fields
from fucina.llm.families.rope import convert_whole_heads
from fucina.llm.families.tensors import Target, Tensor, expert_half, paired, rename
from fucina.progress import log

GATED_NAMES: dict[str, Target] = {
    "layers.N.mlp.gate_proj": "blk.N.ffn_gate",
    "layers.N.mlp.up_proj": "blk.N.ffn_up",
    "layers.N.mlp.down_proj": "blk.N.ffn_down",
}
HALVES_NAMES: dict[str, Target] = {
    "layers.N.self_attn.q_proj": "blk.N.attn_q",
    "layers.N.self_attn.k_proj": "blk.N.attn_k",
}
"""For families whose queries and keys GGUF keeps in the checkpoint's order. Llama's are paired."""
HEAD_NORM_NAMES: dict[str, Target] = {
    "layers.N.self_attn.q_norm": "blk.N.attn_q_norm",
    "layers.N.self_attn.k_norm": "blk.N.attn_k_norm",
}
GATE_AND_UP: Target = {"blk.N.ffn_gate_exps": expert_half(0), "blk.N.ffn_up_exps": expert_half(1)}
"""For a tensor that has each expert's gate above its up projection."""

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


def expert_names(router: str, experts: str) -> dict[str, Target]:
    """Name the tensors of experts that were saved together, or that `stack_experts` has joined."""
    apart = {f"{experts}.{part}_proj": f"blk.N.ffn_{part}_exps" for part in ("gate", "up", "down")}
    return {router: "blk.N.ffn_gate_inp", **apart, f"{experts}.gate_up_proj": GATE_AND_UP}


def convert_decoder(
    config: Fields,
    tensors: Tensors,
    own_names: dict[str, Target],
    convert_rope: Callable[[Fields, int], Converted] = convert_whole_heads,
    activation: Literal["silu", "gelu_tanh"] = "silu",
    biased: str = "q|k|v|output",
) -> Converted:
    """Convert a decoder with rotary attention and RMS norms, in transformers' usual names.

    `own_names` adds the feed-forward tensors, and replaces any of the others. `biased` lists the
    matrices that `attention_bias` speaks of.
    """
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", width // heads)
    if activation == "silu":
        config.choice("hidden_act", "silu", "swish")
    else:
        config.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        config.ignore("hidden_act")
    config.choice("is_causal", True)
    rope, derived = convert_rope(config, head_size)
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
    _check_biases(config, "attention_bias", renamed, rf"\.attn_({biased})\.weight")
    _check_biases(config, "mlp_bias", renamed, r"\.ffn_(gate|up|down)\.weight")
    return settings | rope, tie_head(config, renamed, default=False) | derived


def layers_of_kind(config: Fields, kind: str, usual: Callable[[int], bool]) -> list[bool]:
    """Return which layers `layer_types` gives a kind other than full attention, or else `usual`."""
    layers, kinds = config.count("num_hidden_layers", limit=MAX_BLOCKS), config.get("layer_types")
    if kinds is None:
        return [usual(layer) for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise config.invalid("layer_types", f"a list of {layers} types")
    for each in kinds:
        Fields({"layer_types": each}, config.origin).choice("layer_types", "full_attention", kind)
    return [each == kind for each in kinds]


def convert_windows(config: Fields, usual: Callable[[int], bool]) -> dict[str, Any]:
    """Convert a window that only some layers have."""
    sliding = layers_of_kind(config, "sliding_attention", usual)
    config.ignore("sliding_window")
    if not any(sliding):
        return {}
    return {
        "attention.sliding_window": config.count("sliding_window", limit=MAX_CONTEXT),
        "attention.sliding_window_pattern": np.array(sliding),
    }


def text_model(config: Fields, tensors: Tensors, family: Family) -> tuple[Fields, Tensors]:
    """Take the text model out of a checkpoint that may also see, hear or draft."""
    kept: dict[str, Tensor] = {}
    left_out: set[str] = set()
    for name, tensor in tensors.items():
        if (part := name.removeprefix("model.").partition(".")[0]) in family.other_parts:
            left_out.add(part)
            continue
        plain = re.sub(r"^(model\.)?language_model\.", "", name)
        if plain in kept:
            raise FormatError(f"{config.origin} has both {kept[plain].origin!r} and {name!r}.")
        kept[plain] = tensor
    if left_out:
        count, parts = len(tensors) - len(kept), ", ".join(sorted(left_out))
        log.info("Only the text model is used; %s tensors (%s) are left out.", count, parts)
    if "text_config" not in config:
        return config, kept
    text = config.section("text_config")
    if config.flag("tie_word_embeddings", False):
        text.replace("tie_word_embeddings", True)
    return text, kept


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


def refuse_foreign_code(config: Fields, family: Family) -> None:
    """Code that a checkpoint brings may give its tensors another meaning than their family's."""
    code = config.section("auto_map").get("AutoModelForCausalLM")
    if code is not None and str(code).rpartition("--")[2] != family.own_code:  # After a hub id.
        raise UnsupportedError(
            f"{config.origin} has an 'auto_map': the model brings code of its own, which fucina "
            "does not run. If transformers' built-in model is right for it, remove that field."
        )


def refuse_unread(config: Fields, windowed: bool) -> None:
    """Refuse a field that the family has not read, if it may change the model's results."""
    if not windowed:
        # Some configs spell out that no layer has a window.
        kinds = config.get("layer_types") if "layer_types" in config.unread() else []
        if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
            config.refuse(["layer_types"])
        if "use_sliding_window" in config.unread():
            config.choice("use_sliding_window", False)
        if "use_sliding_window" in config:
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
