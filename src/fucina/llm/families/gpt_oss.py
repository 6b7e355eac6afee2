"""gpt-oss: attention with sinks and a window in every other layer, and clamped, biased experts."""

from fucina.errors import FormatError
from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks
from fucina.llm.families.config import HALVES_NAMES, convert_decoder, convert_windows
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import Target, Tensor, alternate_rows, mapped, transposed

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _by_outputs(tensor: Tensor) -> Tensor:
    """Packed experts have a row for each output; plain ones have a column."""
    return tensor if tensor.format.quantised else transposed(tensor)


_NAMES: dict[str, Target] = {
    "layers.N.self_attn.sinks": "blk.N.attn_sinks",
    "layers.N.post_attention_layernorm": "blk.N.post_attention_norm",
    "layers.N.mlp.router": "blk.N.ffn_gate_inp",
    "layers.N.mlp.experts.gate_up_proj": {
        "blk.N.ffn_gate_exps": lambda tensor: alternate_rows(_by_outputs(tensor), 0),
        "blk.N.ffn_up_exps": lambda tensor: alternate_rows(_by_outputs(tensor), 1),
    },
    "layers.N.mlp.experts.gate_up_proj_bias": {
        "blk.N.ffn_gate_exps.bias": mapped(lambda both: both[..., 0::2]),
        "blk.N.ffn_up_exps.bias": mapped(lambda both: both[..., 1::2]),
    },
    "layers.N.mlp.experts.down_proj": {"blk.N.ffn_down_exps": _by_outputs},
    "layers.N.mlp.experts.down_proj_bias": "blk.N.ffn_down_exps.bias",
}


def _convert(config: Fields, tensors: Tensors) -> Converted:
    config.assume(head_dim=64, attention_bias=True, rms_norm_eps=1e-5, sliding_window=128)
    config.assume(rope_parameters=_YARN, rope_theta=150000.0, max_position_embeddings=131072)
    # GGUF has no keys for these two, so its readers take them as given.
    config.choice("swiglu_limit", 7.0)
    config.choice("swiglu_alpha", 1.702)
    config.ignore("experts_per_token")
    settings, renamed = convert_decoder(config, tensors, HALVES_NAMES | _NAMES)
    settings |= convert_windows(config, lambda layer: layer % 2 == 0)
    settings.setdefault("attention.sliding_window", 0)
    settings["expert_count"] = config.count("num_local_experts", config.count("num_experts", 128))
    settings["expert_used_count"] = config.count("num_experts_per_tok", 4)
    settings["expert_feed_forward_length"] = settings["feed_forward_length"]
    return settings, renamed


def _experts(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
    if (bias := f"{block}.ffn_gate_inp.bias") not in graph.tensors:
        raise FormatError(f"{settings.origin} lacks the tensor {bias!r}, which its family has.")
    return blocks.routed_experts(graph, settings, x, block, "clamped_swiglu")


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    settings.assume(**{"rope.scaling.yarn_truncate": False})  # Earlier converters left it out.
    attention = blocks.RotaryAttention(halves=True, window_period=2, sinks=True)
    return blocks.decoder(graph, settings, _experts, attention, second_norm="post_attention_norm")


GPT_OSS = Family("gpt-oss", _convert, _logits)
