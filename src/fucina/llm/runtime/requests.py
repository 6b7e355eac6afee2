"""Checks a prompt and its options, and makes the reply that the scheduler will write."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from fucina.errors import InputError
from fucina.llm.gguf import Metadata
from fucina.llm.runtime.generation import Constraint, Reply
from fucina.llm.runtime.prompts import Prompt, checked_ids, encode, is_text, require_room
from fucina.llm.runtime.sampling import Sampler, Sampling, model_defaults
from fucina.llm.runtime.scores import LogProbabilities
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


class Requests:
    """It touches no device, so any thread may use it."""

    def __init__(self, metadata: Metadata, context: int, vocabulary: int) -> None:
        self.metadata, self.context, self.vocabulary = metadata, context, vocabulary

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.metadata)

    def reply(
        self,
        prompt: Prompt,
        options: Options,
        *,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        score_prompt: bool = False,
    ) -> Reply:
        """With `logprobs`, each token is scored, beside that many of the likeliest ones."""
        if unknown := sorted(set(options) - set(Options.__annotations__)):
            known = ", ".join(Options.__annotations__)
            raise InputError(f"There is no option named {unknown[0]!r}. The options are {known}.")
        chosen: dict[str, Any] = {k: value for k, value in options.items() if value is not None}
        max_tokens = chosen.pop("max_tokens", self.context)
        if not isinstance(max_tokens, int | np.integer) or max_tokens < 0:
            raise InputError(f"max_tokens must be a whole number from 0 up, not {max_tokens!r}.")
        stop, ignore_eos = chosen.pop("stop", ()), chosen.pop("ignore_eos", False)
        if not isinstance(ignore_eos, bool | np.bool_):
            raise InputError(f"ignore_eos must be True or False, not {ignore_eos!r}.")
        sampling = Sampling(**model_defaults(self.metadata) | chosen)
        checked_ids(list(sampling.logit_bias), self.vocabulary)

        ids = self._ids(prompt)
        tokenizer = self.tokenizer if self.has_tokenizer or stop else None
        text = TextStream(tokenizer, stop, ids) if tokenizer else None
        stop_ids = () if ignore_eos or tokenizer is None else tokenizer.stop_ids
        count = min(int(max_tokens), self.context - len(ids))
        first_scored = 0 if score_prompt else len(ids) - 1
        observer = None if logprobs is None else LogProbabilities(first_scored, logprobs)
        return Reply(ids, Sampler(sampling, ids), count, text, stop_ids, constraint, observer)

    @property
    def has_tokenizer(self) -> bool:
        """A model without a tokenizer still continues token ids, and gives no text."""
        return self.metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")

    def _ids(self, prompt: Prompt) -> list[int]:
        if is_text(prompt):
            prompt = encode(prompt, self.tokenizer, self.context)
        if not (ids := checked_ids(prompt, self.vocabulary)):
            raise InputError("The prompt is empty, and this model starts a text with no token.")
        require_room(len(ids), self.context, reply=True)
        return ids
