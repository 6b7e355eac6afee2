"""Embeddings for each layer: a token's second, small vector, which gates a last branch there."""

from dataclasses import replace

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families import blocks
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import Target, Tensor

NAMES: dict[str, Target] = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "layers.N.per_layer_input_gate": "blk.N.inp_gate",
    "layers.N.per_layer_projection": "blk.N.proj",
    "layers.N.post_per_layer_input_norm": "blk.N.post_norm",
}
_SIZE, _TABLE = "embedding_length_per_layer_input", "per_layer_token_embd.weight"


def convert(config: Fields, tensors: dict[str, Tensor]) -> dict[str, int]:
    """Return GGUF's settings, and cut from the table the rows that no token reaches."""
    config.ignore("vocab_size_per_layer_input")
    if table := tensors.get(_TABLE):
        rows = min(table.shape[0], config.count("vocab_size"))
        tensors[_TABLE] = replace(table, shape=(rows, *table.shape[1:]))
    return {_SIZE: config.count("hidden_size_per_layer_input", 0, least=0)}


def embed(graph: GraphBuilder, settings: Fields, x: Node) -> Node | None:
    """Return the embeddings of all layers side by side, if the model has any."""
    if not (size := settings.count(_SIZE, 0, least=0)):
        return None
    width = size * len(blocks.blocks(settings))
    own = graph.embed("per_layer_token_embd", settings.count("vocab_size"), width)
    own = graph.scale(own, size**0.5)
    derived = graph.scale(graph.linear(x, "per_layer_model_proj", width), x.width**-0.5)
    derived = graph.head_norm(derived, "per_layer_proj_norm", size, blocks.epsilon(settings))
    return graph.scale(graph.add(own, derived), 0.5**0.5)


def branch(graph: GraphBuilder, settings: Fields, x: Node, block: str, embeddings: Node) -> Node:
    size = settings.count(_SIZE)
    gate = graph.activation(graph.linear(x, f"{block}.inp_gate", size), "gelu_tanh")
    h = graph.multiply(gate, graph.slice(embeddings, blocks.layer_of(block) * size, size))
    h = graph.linear(h, f"{block}.proj", x.width)
    return blocks.norm(graph, settings, h, f"{block}.post_norm")
