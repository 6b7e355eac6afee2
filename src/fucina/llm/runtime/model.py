"""A loaded language model: the object that `fucina.load` returns."""

import reprlib
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from fucina.errors import InputError
from fucina.llm.gguf import Metadata
from fucina.llm.runtime import pages
from fucina.llm.runtime.decoding import decode, reading_bar
from fucina.llm.runtime.engine import Chunk, Engine
from fucina.llm.runtime.generation import Generation, Reply, Stream
from fucina.llm.runtime.prompts import Prompt, checked_ids, encode, is_text, require_room
from fucina.llm.runtime.sampling import GREEDY, Sampler, Sampling, model_defaults
from fucina.llm.text import TextStream, Tokenizer


class Options(TypedDict, total=False):
    """An option that is left out, or None, is the model's own default, or else fucina's."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None


class Model:
    """Threads may share a model. Their steps take turns, and their texts share one pool."""

    def __init__(self, engine: Engine, metadata: Metadata) -> None:
        self._engine: Engine | None = engine
        self._metadata = metadata
        self._lock = threading.RLock()  # The collector may close a stream in the midst of a step.
        self._overlap = engine.device.asynchronous
        self.context: int = engine.plan.context
        """The most tokens that a prompt and its reply may have together."""
        self.vocabulary_size: int = engine.vocabulary
        self.device: str = engine.device.backend

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_metadata(self._metadata)

    def logits(self, token_ids: Sequence[int] | NDArray[np.integer]) -> NDArray[np.float32]:
        """Return, for each token, the scores of the next: `[len(token_ids), vocabulary_size]`."""
        ids = checked_ids(token_ids, self.vocabulary_size)
        require_room(len(ids), self.context, reply=False)
        logits = np.empty((len(ids), self.vocabulary_size), np.float32)
        with self._sequence() as sequence, reading_bar(len(ids)) as advance:
            while (first := sequence.length) < len(ids):
                with self._turn() as engine:
                    tokens = ids[first : first + engine.max_outputs]
                    engine.step([Chunk(sequence, tokens, [GREEDY] * len(tokens))])
                    logits[first : sequence.length] = engine.logits()
                advance(len(tokens))
        return logits

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue raw text or token ids, or answer a list of chat messages."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[Options]
    ) -> list[Generation]:
        """Like `generate` for each prompt, but much faster: their tokens share steps."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError(f"Expected a list of prompts, not {reprlib.repr(prompts)}.")
        replies = [self._reply(prompt, options) for prompt in prompts]
        with self._turn() as engine:
            # A step has room for as many biases as the vocabulary has tokens.
            biases = len(options.get("logit_bias") or ()) if replies else 0
            most = min(engine.max_outputs, engine.pages.slots, engine.vocabulary // max(biases, 1))
            lengths = [len(reply.prompt) + reply.left for reply in replies]
            groups = pages.fitting_groups(lengths, engine.pages.pages, most)
        for group in groups:
            for _ in self._decode(replies[group]):
                pass
        return [reply.result() for reply in replies]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Like `generate`, but yield the text as it comes. Bad arguments are refused at once."""
        reply = self._reply(prompt, options)
        return Stream(reply, self._decode([reply]))

    def close(self) -> None:
        """Free the model's memory and threads."""
        with self._lock:
            if self._engine is not None:
                device, self._engine = self._engine.device, None
                device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @cached_property
    def _tokenizer_if_any(self) -> Tokenizer | None:
        """A model without a tokenizer still continues token ids, and gives no text."""
        if self._metadata.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
            return None
        return self.tokenizer

    def _reply(self, prompt: Prompt, options: Options) -> Reply:
        if unknown := sorted(set(options) - set(Options.__annotations__)):
            known = ", ".join(Options.__annotations__)
            raise InputError(f"There is no option named {unknown[0]!r}. The options are {known}.")
        chosen: dict[str, Any] = {k: value for k, value in options.items() if value is not None}
        max_tokens = chosen.pop("max_tokens", self.context)
        if not isinstance(max_tokens, int | np.integer) or max_tokens < 0:
            raise InputError(f"max_tokens must be a whole number from 0 up, not {max_tokens!r}.")
        stop, ignore_eos = chosen.pop("stop", ()), chosen.pop("ignore_eos", False)
        sampling = Sampling(**model_defaults(self._metadata) | chosen)
        checked_ids(sampling.logit_bias, self.vocabulary_size)

        if is_text(prompt):
            ids = encode(prompt, self.tokenizer, self.context)
        else:
            ids = checked_ids(prompt, self.vocabulary_size)
        if not ids:
            raise InputError("The prompt is empty, and this model starts a text with no token.")
        require_room(len(ids), self.context, reply=True)
        tokenizer = self._tokenizer_if_any or (self.tokenizer if stop else None)
        text = TextStream(tokenizer, stop, ids) if tokenizer else None
        stop_ids = () if ignore_eos or tokenizer is None else tokenizer.stop_ids
        count = min(int(max_tokens), self.context - len(ids))
        return Reply(ids, Sampler(sampling, ids), count, text, stop_ids)

    def _decode(self, replies: list[Reply]) -> Generator[None, None, None]:
        with ExitStack() as stack:
            sequences = {reply: stack.enter_context(self._sequence()) for reply in replies}
            yield from decode(self._turn, sequences, self._overlap)

    @contextmanager
    def _turn(self) -> Iterator[Engine]:
        with self._lock:
            if self._engine is None:
                raise InputError("This model has been closed. Load it again.")
            yield self._engine

    @contextmanager
    def _sequence(self) -> Iterator[pages.Sequence]:
        with self._turn() as engine:
            book = engine.pages
            sequence = book.open()
        del engine  # An unfinished stream must not keep a closed model's memory.
        try:
            yield sequence
        finally:
            with self._lock:
                book.close(sequence)
