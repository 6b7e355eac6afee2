"""What a family of models must say about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Node
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import Tensor

Tensors = Mapping[str, Tensor]
Converted = tuple[dict[str, Any], dict[str, Tensor]]
"""GGUF's settings, without the architecture's prefix, and the tensors by their GGUF names."""


@dataclass(frozen=True)
class Family:
    """`convert` takes config.json and a checkpoint's tensors to GGUF's terms.

    `logits` builds the graph from GGUF's settings alone, so it serves files from any converter.
    `other_parts` are the modules that a checkpoint may have beside its text model, and `own_code`
    is a class that checkpoints bring along although transformers has the same built in. With
    `tokenizer_by_class`, transformers cuts text by the rules of the class that the checkpoint
    names, and not by those in its tokenizer.json.
    """

    architecture: str
    convert: Callable[[Fields, Tensors], Converted]
    logits: Callable[[GraphBuilder, Fields], Node]
    other_parts: tuple[str, ...] = ()
    own_code: str = ""
    tokenizer_by_class: bool = False
