"""The parts of a graph that several families share, built from GGUF's settings and names."""

from collections.abc import Callable
from dataclasses import dataclass

from fucina.llm.compiler.graph import GraphBuilder, Heads, Node, Rope
from fucina.llm.families.fields import MAX_BLOCKS, MAX_CONTEXT, Fields

Branch = Callable[[GraphBuilder, Fields, Node, str], Node]


@dataclass(frozen=True)
class Multipliers:
    """Factors on the embeddings, on each branch that joins the residual, and on the logits."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


def blocks(settings: Fields) -> list[str]:
    return [f"blk.{index}" for index in range(settings.count("block_count", limit=MAX_BLOCKS))]


def embed(graph: GraphBuilder, settings: Fields) -> Node:
    vocabulary, width = settings.count("vocab_size"), settings.count("embedding_length")
    return graph.embed("token_embd", vocabulary, width)


def head(graph: GraphBuilder, settings: Fields, x: Node) -> Node:
    name = "output" if graph.has("output") else "token_embd"
    return graph.linear(x, name, settings.count("vocab_size"))


def attention_heads(settings: Fields) -> Heads:
    query = settings.count("attention.head_count")
    size = settings.count("attention.key_length", settings.count("embedding_length") // query)
    settings.choice("attention.value_length", size)
    settings.choice("attention.causal", True)
    return Heads(query, settings.count("attention.head_count_kv", query), size)


def rope(graph: GraphBuilder, settings: Fields, head_size: int, halves: bool) -> Rope:
    settings.choice("rope.dimension_count", head_size)
    settings.choice("rope.scaling.attn_factor", 1.0)
    settings.ignore("rope.scaling.original_context_length", "rope.scaling.finetuned")
    # Older files have the second key. In both, zero stands for no scaling.
    factors = [name for name in ("rope.scaling.factor", "rope.scale_linear") if settings.get(name)]
    linear = settings.choice("rope.scaling.type", "linear", "none") == "linear"
    scale = settings.number(factors[0]) if linear and factors else 1.0
    base = settings.number("rope.freq_base", 10000.0)
    return graph.rope(base, head_size, scale, "rope_freqs", halves)


def rotary_attention(
    graph: GraphBuilder,
    settings: Fields,
    x: Node,
    block: str,
    halves: bool = False,
    head_norms: bool = False,
) -> Node:
    heads = attention_heads(settings)
    positions = rope(graph, settings, heads.size, halves)
    q = graph.linear(x, f"{block}.attn_q", heads.query * heads.size)
    k = graph.linear(x, f"{block}.attn_k", heads.kv * heads.size)
    v = graph.linear(x, f"{block}.attn_v", heads.kv * heads.size)
    if head_norms:
        epsilon = settings.number("attention.layer_norm_rms_epsilon")
        q = graph.head_norm(q, f"{block}.attn_q_norm", heads.size, epsilon)
        k = graph.head_norm(k, f"{block}.attn_k_norm", heads.size, epsilon)
    q, k = graph.rotary(q, positions), graph.rotary(k, positions)
    # For these two, as for llama.cpp, zero stands for the usual scale and for no window.
    scale, window = heads.size**-0.5, 0
    if settings.get("attention.scale"):
        scale = settings.number("attention.scale")
    if settings.get("attention.sliding_window"):
        window = settings.count("attention.sliding_window", limit=MAX_CONTEXT)
    attended = graph.attention(q, k, v, heads, scale, window)
    return graph.linear(attended, f"{block}.attn_output", x.width)


def gated_feed_forward(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
    hidden = settings.count("feed_forward_length")
    gate = graph.activation(graph.linear(x, f"{block}.ffn_gate", hidden), "silu")
    up = graph.linear(x, f"{block}.ffn_up", hidden)
    return graph.linear(graph.multiply(gate, up), f"{block}.ffn_down", x.width)


def routed_experts(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
    count, used = settings.count("expert_count"), settings.count("expert_used_count")
    hidden = settings.count("expert_feed_forward_length", settings.count("feed_forward_length"))
    return graph.experts(x, block, count, used, hidden, "silu")


def decoder(
    graph: GraphBuilder,
    settings: Fields,
    feed_forward: Branch,
    multipliers: Multipliers,
    attention: Branch = rotary_attention,
) -> Node:
    """Return the logits of a decoder with rotary attention and an RMS norm before each branch."""
    epsilon = settings.number("attention.layer_norm_rms_epsilon")
    x = graph.scale(embed(graph, settings), multipliers.embedding)
    for block in blocks(settings):
        for norm, branch in (("attn_norm", attention), ("ffn_norm", feed_forward)):
            change = branch(graph, settings, graph.rms_norm(x, f"{block}.{norm}", epsilon), block)
            x = graph.add(x, graph.scale(change, multipliers.residual))
    x = graph.rms_norm(x, "output_norm", epsilon)
    return graph.scale(head(graph, settings, x), multipliers.logits)
