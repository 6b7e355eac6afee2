"""The parts of a graph that several families share, built from GGUF's settings and names."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import ActivationName, Heads, Node
from fucina.llm.families.fields import MAX_BLOCKS, MAX_CONTEXT, Fields
from fucina.llm.families.rope import read_rope

Branch = Callable[[GraphBuilder, Fields, Node, str], Node]


@dataclass(frozen=True)
class Multipliers:
    """Factors on the embeddings, on each branch that joins the residual, and on the logits."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


def blocks(settings: Fields) -> list[str]:
    return [f"blk.{index}" for index in range(settings.count("block_count", limit=MAX_BLOCKS))]


def layer_of(block: str) -> int:
    return int(block.removeprefix("blk."))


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


def epsilon(settings: Fields) -> float:
    return settings.number("attention.layer_norm_rms_epsilon")


def norm(graph: GraphBuilder, settings: Fields, x: Node, name: str) -> Node:
    return graph.rms_norm(x, name, epsilon(settings))


def windows(settings: Fields, period: int) -> list[int]:
    """Return each layer's window. As for llama.cpp, zero stands for none."""
    size = settings.count("attention.sliding_window", 0, MAX_CONTEXT, least=0)
    sliding = settings.pattern("attention.sliding_window_pattern", len(blocks(settings)), period)
    return [size * slides for slides in sliding]


def project(
    graph: GraphBuilder, x: Node, block: str, heads: Heads, own_values: bool = True
) -> list[Node]:
    """Return queries, keys and values, from three matrices or from one that joins them."""
    widths = [heads.query * heads.size, heads.kv * heads.size, heads.kv * heads.size]
    if graph.has(f"{block}.attn_qkv"):
        return graph.linear_parts(x, f"{block}.attn_qkv", widths)
    q = graph.linear(x, f"{block}.attn_q", widths[0])
    k = graph.linear(x, f"{block}.attn_k", widths[1])
    return [q, k, graph.linear(x, f"{block}.attn_v", widths[2]) if own_values else k]


@dataclass(frozen=True)
class RotaryAttention:
    """A branch. The periods are those of `Fields.pattern`, for files that list no layers."""

    halves: bool = False  # Rotary partners lie in opposite halves.
    partial: bool = False  # Part of a head may not turn.
    head_norms: bool = False
    gated: bool = False  # Each query head is followed by the rows of a gate on its result.
    sinks: bool = False
    window_period: int = 0
    rope_period: int = 0

    def __call__(self, graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
        heads, layer = attention_heads(settings), layer_of(block)
        rows = replace(heads, query=2 * heads.query) if self.gated else heads
        q, k, v = project(graph, x, block, rows)
        if self.gated:
            q, gate = graph.alternate(q, heads.size)
        if self.head_norms:
            q = graph.head_norm(q, f"{block}.attn_q_norm", heads.size, epsilon(settings))
            k = graph.head_norm(k, f"{block}.attn_k_norm", heads.size, epsilon(settings))
        positions = read_rope(graph, settings, heads.size, self.halves, self.partial)
        turned = settings.pattern("attention.rope_pattern", len(blocks(settings)), self.rope_period)
        if turned[layer]:
            q, k = graph.rotary(q, positions), graph.rotary(k, positions)
        scale = heads.size**-0.5
        if settings.get("attention.scale"):  # As for llama.cpp, zero stands for the usual.
            scale = settings.number("attention.scale")
        window = windows(settings, self.window_period)[layer]
        sinks = f"{block}.attn_sinks" if self.sinks else ""
        attended = graph.attention(q, k, v, heads, scale, window, sinks)
        if self.gated:
            attended = graph.multiply(attended, graph.activation(gate, "sigmoid"))
        return graph.linear(attended, f"{block}.attn_output", x.width)


def gated_network(
    graph: GraphBuilder, x: Node, names: str, hidden: int, function: ActivationName
) -> Node:
    """`names` has a `{}` for "gate", "up" and "down"."""
    gate = graph.activation(graph.linear(x, names.format("gate"), hidden), function)
    up = graph.linear(x, names.format("up"), hidden)
    return graph.linear(graph.multiply(gate, up), names.format("down"), x.width)


def gated_feed_forward(graph: GraphBuilder, settings: Fields, x: Node, block: str) -> Node:
    hidden = settings.count("feed_forward_length")
    return gated_network(graph, x, f"{block}.ffn_{{}}", hidden, "silu")


def routed_experts(
    graph: GraphBuilder,
    settings: Fields,
    x: Node,
    block: str,
    function: ActivationName = "silu",
    routed_by: Node | None = None,
) -> Node:
    count, used = settings.count("expert_count"), settings.count("expert_used_count")
    own, dense = "expert_feed_forward_length", "feed_forward_length"
    settings.ignore(dense)
    hidden = settings.count(own if settings.get(own) else dense)
    return graph.experts(x, block, count, used, hidden, function, routed_by)


def decoder(
    graph: GraphBuilder,
    settings: Fields,
    feed_forward: Branch,
    attention: Branch | None = None,
    multipliers: Multipliers | None = None,
    second_norm: str = "ffn_norm",
) -> Node:
    """Return the logits of a decoder with an RMS norm before each branch."""
    branches = {"attn_norm": attention or RotaryAttention(), second_norm: feed_forward}
    multipliers = multipliers or Multipliers()
    x = graph.scale(embed(graph, settings), multipliers.embedding)
    for block in blocks(settings):
        for name, branch in branches.items():
            change = branch(graph, settings, norm(graph, settings, x, f"{block}.{name}"), block)
            x = graph.add(x, graph.scale(change, multipliers.residual))
    x = norm(graph, settings, x, "output_norm")
    return graph.scale(head(graph, settings, x), multipliers.logits)
