"""The settings of well-known models, from which a graph is built with no file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fucina.errors import InputError
from fucina.llm.compiler.graph import Graph
from fucina.llm.families import trace_graph


@dataclass(frozen=True)
class Shape:
    description: str
    layers: int
    width: int
    heads: tuple[int, int, int]  # query, key and value, size
    hidden: int
    vocabulary: int
    tied: bool = False
    experts: tuple[int, int] | None = None  # all, used
    architecture: str = "llama"
    settings: Mapping[str, object] = field(default_factory=dict, hash=False)
    biased: tuple[str, ...] = ()  # The matrices of a layer that have biases.

    def graph(self) -> Graph:
        biases = [f"blk.{i}.{name}.bias" for i in range(self.layers) for name in self.biased]
        return trace_graph(self.metadata(), {*biases, *([] if self.tied else ["output.weight"])})

    def metadata(self) -> dict[str, object]:
        settings = {
            "block_count": self.layers,
            "context_length": 131072,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads[0],
            "attention.head_count_kv": self.heads[1],
            "attention.key_length": self.heads[2],
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 500000.0,
        }
        if self.experts:
            settings |= {"expert_count": self.experts[0], "expert_used_count": self.experts[1]}
        named = {
            f"{self.architecture}.{key}": value
            for key, value in {**settings, **self.settings}.items()
        }
        return {"general.architecture": self.architecture, **named}


SHAPES = {
    "1.7b": Shape("SmolLM2-1.7B", 24, 2048, (32, 32, 64), 8192, 49152, tied=True),
    "8b": Shape("Llama-3.1-8B", 32, 4096, (32, 8, 128), 14336, 128256),
    "30b-a3b": Shape(
        "Qwen3-30B-A3B",
        48,
        2048,
        (32, 4, 128),
        768,
        151936,
        experts=(128, 8),
        architecture="qwen3moe",
    ),
}


def find_shape(name: str) -> Shape:
    if (shape := SHAPES.get(name.lower())) is None:
        raise InputError(f"There is no shape named {name!r}. Choose {', '.join(SHAPES)}.")
    return shape
