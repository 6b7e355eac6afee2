"""GPT-2: learned positions, layer norms, and matrices that checkpoints keep transposed."""

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks
from fucina.llm.families.config import tie_head
from fucina.llm.families.family import Converted, Family, Tensors
from fucina.llm.families.fields import MAX_BLOCKS, MAX_CONTEXT, Fields
from fucina.llm.families.tensors import Target, rename, transposed

_NAMES: dict[str, Target] = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "h.N.ln_1": "blk.N.attn_norm",
    "h.N.attn.c_attn": {"blk.N.attn_qkv": transposed},
    "h.N.attn.c_proj": {"blk.N.attn_output": transposed},
    "h.N.ln_2": "blk.N.ffn_norm",
    "h.N.mlp.c_fc": {"blk.N.ffn_up": transposed},
    "h.N.mlp.c_proj": {"blk.N.ffn_down": transposed},
    "ln_f": "output_norm",
    "lm_head": "output",
    # The causal mask, which older checkpoints saved.
    "h.N.attn.bias": {},
    "h.N.attn.masked_bias": {},
}


def _convert(config: Fields, tensors: Tensors) -> Converted:
    config.choice("activation_function", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
    config.choice("scale_attn_weights", True)
    config.ignore("reorder_and_upcast_attn")
    width = config.count("n_embd")
    settings = {
        "vocab_size": config.count("vocab_size"),
        "context_length": config.count("n_positions", 1024, MAX_CONTEXT),
        "embedding_length": width,
        "block_count": config.count("n_layer", limit=MAX_BLOCKS),
        "feed_forward_length": config.count("n_inner", 4 * width),
        "attention.head_count": config.count("n_head"),
        "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
    }
    if width % config.count("n_head"):
        raise config.invalid("n_head", f"a divisor of n_embd, {width}")
    renamed = rename(tensors, _NAMES, "transformer.", config.origin)
    return settings, tie_head(config, renamed, default=True)


def _logits(graph: GraphBuilder, settings: Fields) -> Node:
    heads = blocks.attention_heads(settings)
    epsilon = settings.number("attention.layer_norm_epsilon")
    context = settings.count("context_length", limit=MAX_CONTEXT)
    widths = [heads.query * heads.size, heads.kv * heads.size, heads.kv * heads.size]

    x = blocks.embed(graph, settings)
    x = graph.add(x, graph.embed_positions("position_embd", context, x.width))
    for block in blocks.blocks(settings):
        normed = graph.layer_norm(x, f"{block}.attn_norm", epsilon)
        q, k, v = graph.linear_parts(normed, f"{block}.attn_qkv", widths)
        attended = graph.attention(q, k, v, heads, heads.size**-0.5)
        x = graph.add(x, graph.linear(attended, f"{block}.attn_output", x.width))

        normed = graph.layer_norm(x, f"{block}.ffn_norm", epsilon)
        hidden = graph.linear(normed, f"{block}.ffn_up", settings.count("feed_forward_length"))
        hidden = graph.activation(hidden, "gelu_tanh")
        x = graph.add(x, graph.linear(hidden, f"{block}.ffn_down", x.width))
    return blocks.head(graph, settings, graph.layer_norm(x, "output_norm", epsilon))


GPT2 = Family("gpt2", _convert, _logits, tokenizer_by_class=True)
