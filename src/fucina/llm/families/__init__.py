"""The families of models: from a checkpoint to GGUF's terms, and from those to a graph."""

from collections.abc import Collection, Mapping
from itertools import dropwhile
from typing import Any

from fucina.errors import FormatError, UnsupportedError
from fucina.llm.compiler.builder import GraphBuilder
from fucina.llm.compiler.graph import Graph
from fucina.llm.families import (
    config,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    phi3,
    qwen2,
    qwen3,
    qwen35,
    smollm3,
)
from fucina.llm.families.family import Converted, Tensors
from fucina.llm.families.fields import MAX_CONTEXT, Fields
from fucina.llm.families.tensors import Tensor
from fucina.llm.formats import FORMATS, can_unpack
from fucina.llm.gguf import Metadata, TensorInfo

__all__ = [
    "Tensor",
    "build_graph",
    "check_model_type",
    "convert_checkpoint",
    "has_tokenizer_by_class",
    "trace_graph",
]

MODEL_TYPES = {
    "gemma3": gemma3.MULTIMODAL,
    "gemma3_text": gemma3.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified": gemma4.GEMMA4_UNIFIED,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "gpt2": gpt2.GPT2,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "phi3": phi3.PHI3,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.QWEN3,
    "qwen3_5": qwen35.QWEN35,
    "qwen3_5_moe": qwen35.QWEN35_MOE,
    "qwen3_5_moe_text": qwen35.QWEN35_MOE,
    "qwen3_5_text": qwen35.QWEN35,
    "qwen3_moe": qwen3.QWEN3_MOE,
    "smollm3": smollm3.SMOLLM3,
}
"""Each `model_type` of config.json, with its family."""

_ARCHITECTURES = {family.architecture: family for family in MODEL_TYPES.values()}
_TOKENS = "tokenizer.ggml.tokens"


def check_model_type(values: Mapping[str, Any], origin: str) -> None:
    """Refuse a config.json of an unknown kind. That needs no look at any other file."""
    fields = Fields(values, origin)
    config.refuse_foreign_code(fields, MODEL_TYPES[_one_of(fields, "model_type", MODEL_TYPES)])


def has_tokenizer_by_class(model_type: object) -> bool:
    """Tell whether transformers takes its rules from a class, as it does with no type at all."""
    family = MODEL_TYPES.get(str(model_type))
    return family.tokenizer_by_class if family else model_type is None


def convert_checkpoint(values: Mapping[str, Any], tensors: Tensors, origin: str) -> Converted:
    """Return the GGUF metadata for a config.json, and the checkpoint's tensors as GGUF's."""
    check_model_type(values, origin)
    fields = Fields(values, origin)
    family = MODEL_TYPES[fields.get("model_type")]
    if family.other_parts:
        fields, tensors = config.text_model(fields, tensors, family)
    settings, renamed = family.convert(fields, tensors)
    config.refuse_unread(fields, windowed="attention.sliding_window" in settings)
    metadata = {f"{family.architecture}.{key}": value for key, value in settings.items()}
    return {"general.architecture": family.architecture} | metadata, renamed


def build_graph(
    metadata: Metadata, tensors: Mapping[str, TensorInfo | Tensor], origin: str = "The model"
) -> Graph:
    """Return a model's graph, once its settings account for each tensor and each tensor fits."""
    Fields(metadata, origin, "general.").choice("type", "model")
    if not tensors:
        raise FormatError(f"{origin} has no tensors: it is at most a tokenizer, not a model.")
    graph = trace_graph(metadata, tensors, origin)
    for name, shape in graph.weights.items():
        if name not in tensors:
            raise FormatError(f"{origin} lacks the tensor {name!r}, which its settings call for.")
        tensor = tensors[name]
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise FormatError(
                f"{origin}: the tensor {_label(name, tensor)} has the shape "
                f"{list(tensor.shape)}, but the model's settings call for {list(shape)}."
            )
        if not can_unpack(tensor.format):
            raise UnsupportedError(
                f"{origin}: the tensor {_label(name, tensor)} is stored as {tensor.format}, "
                f"which fucina cannot run. It runs {', '.join(FORMATS)}, and more slowly every "
                "other type that the `gguf` package unpacks."
            )
    if extra := [name for name in tensors if name not in graph.weights and name not in graph.idle]:
        raise UnsupportedError(
            f"{origin} has the tensor {_label(extra[0], tensors[extra[0]])}, which is no part of "
            f"a {metadata['general.architecture']} model with its settings."
        )
    return graph


def trace_graph(metadata: Metadata, names: Collection[str], origin: str = "The model") -> Graph:
    """Return the graph that the settings describe. `names` only decide what is optional."""
    architecture = _one_of(Fields(metadata, origin, "general."), "architecture", _ARCHITECTURES)
    tokens = metadata.get(_TOKENS)
    # Not every converter writes the vocabulary's size; llama.cpp then counts the tokens.
    counted = {f"{architecture}.vocab_size": len(tokens)} if isinstance(tokens, list) else {}
    settings = Fields({**counted, **metadata}, origin, f"{architecture}.")
    if isinstance(tokens, list) and settings.count("vocab_size") != len(tokens):
        raise settings.invalid("vocab_size", f"the number of tokens, {len(tokens):,}")
    builder = GraphBuilder(names)
    logits = _ARCHITECTURES[architecture].logits(builder, settings)
    context = settings.count("context_length", limit=MAX_CONTEXT)
    settings.refuse(settings.unread())
    return builder.finish(logits, context)


def _one_of(fields: Fields, name: str, known: Collection[str]) -> str:
    if not isinstance(fields.get(name), str):
        raise fields.invalid(name, f"one of {', '.join(known)}")
    return str(fields.choice(name, *known))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Some writers of GGUF drop outer dimensions of 1, and some keep them."""
    return tuple(dropwhile(lambda size: size == 1, shape))


def _label(name: str, tensor: TensorInfo | Tensor) -> str:
    return repr(tensor.origin if isinstance(tensor, Tensor) else name)
