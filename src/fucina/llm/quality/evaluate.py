"""Runs a model, and perhaps a reference, over a text by the protocol of `llama-perplexity`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fucina.device import Device
from fucina.device.buffer import Array
from fucina.errors import InputError
from fucina.llm.artifact import inspect_model
from fucina.llm.artifact.peek import peek
from fucina.llm.gguf import Metadata
from fucina.llm.quality.corpus import CHUNK, SHORTEST_CHUNK, Corpus, first_scored, read_text
from fucina.llm.quality.scores import Figure, Tally
from fucina.llm.runtime.engine import Chunk, Engine
from fucina.llm.runtime.loading import open_engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.sampling import GREEDY
from fucina.llm.sources import Gguf, SourceName, locate
from fucina.llm.text import keys
from fucina.progress import progress

_ROWS = 64  # Of logits at a time. Every backend gives as many in one step.


@dataclass(frozen=True)
class Protocol:
    """The first `chunks` chunks, or all, of `context` tokens each: 512, if the model takes them."""

    context: int | None = None
    chunks: int | None = None
    quant: str | None = None
    kv: str = "f16"

    def __post_init__(self) -> None:
        if self.context is not None and self.context < SHORTEST_CHUNK:
            raise InputError(f"A chunk needs at least {SHORTEST_CHUNK} tokens, not {self.context}.")
        if self.chunks is not None and self.chunks < 1:
            raise InputError(f"At least one chunk must be scored, not {self.chunks}.")


@dataclass(frozen=True)
class Evaluation:
    context: int
    chunks: int
    tokens: int
    figures: dict[str, Figure]


def evaluate(
    model: SourceName,
    text: SourceName,
    device: Device,
    protocol: Protocol,
    reference: SourceName | None = None,
) -> Evaluation:
    """A reference that is a checkpoint runs in its own precision."""
    content, source = read_text(text), peek(model)
    context = protocol.context or max(SHORTEST_CHUNK, min(CHUNK, source.graph.context))
    corpus = Corpus(content, source.metadata)
    chunks = corpus.chunks(context)[: protocol.chunks]
    if not len(chunks):
        raise InputError(
            f"{text} has {len(corpus.tokens):,} tokens, fewer than one chunk of {context:,}. "
            "Give a longer text, or a shorter --context."
        )
    models = [(model, protocol.quant)]
    if reference is not None:
        _require_same_vocabulary(source.metadata, peek(reference).metadata, reference)
        models.append((reference, _own_precision(reference)))
    limits = Limits(context, protocol.kv, sequences=2)
    engines = [open_engine(*each, device, limits, deterministic=True)[0] for each in models]

    tally = Tally()
    with progress("Scoring", len(chunks)) as advance:
        for chunk in chunks:
            following = chunk[first_scored(context) + 1 :]
            for step, logits in enumerate(zip(*(_logits(e, chunk) for e in engines), strict=True)):
                tally.add(following[step * _ROWS :][:_ROWS], *logits)
            advance(1, f"perplexity {tally.figures()['perplexity'].value:.3f}")
    return Evaluation(context, len(chunks), tally.tokens, tally.figures())


def _logits(engine: Engine, chunk: Array) -> Iterator[Array]:
    tokens, first = chunk[:-1].tolist(), first_scored(len(chunk))
    sequence = engine.pages.open()
    try:
        for start in range(0, first, engine.max_tokens):
            engine.step([Chunk(sequence, tokens[start : min(start + engine.max_tokens, first)])])
        for start in range(first, len(tokens), _ROWS):
            scored = tokens[start : start + _ROWS]
            engine.step([Chunk(sequence, scored, [GREEDY] * len(scored))])
            yield engine.logits()
    finally:
        engine.pages.close(sequence)


def _own_precision(model: SourceName) -> str | None:
    if isinstance(locate(model), Gguf):
        return None
    stored = inspect_model(model).quant
    return stored if stored in ("F32", "F16") else "BF16"


def _require_same_vocabulary(ours: Metadata, theirs: Metadata, reference: SourceName) -> None:
    a, b = (np.array(each.get(keys.TOKENS, ()), object) for each in (ours, theirs))
    # Converters name a few unused tokens apart.
    if len(a) != len(b) or np.count_nonzero(a != b) > len(a) // 20:
        raise InputError(
            f"{reference} has another vocabulary ({len(b):,} tokens, beside {len(a):,}), so its "
            "predictions cannot be compared. Give the model that this one was quantised from."
        )
