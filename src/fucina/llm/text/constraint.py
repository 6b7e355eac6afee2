"""Hold a reply to a grammar: llguidance says which tokens may come next."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from fucina.errors import InputError, UnsupportedError
from fucina.llm.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1_000_000

_ALLOWANCE, _ALLOWANCE_PER_TOKEN = 0.02, 0.0005
"""Seconds of masks that a reply may take from the thread that steps the model for everyone."""


class Vocabulary:
    """A model's tokens as llguidance takes them. `size` is the width of its logits."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        if not tokenizer.stop_ids:
            raise UnsupportedError("The model has no token to end with, so it takes no schema.")
        self.controls = tokenizer._chat.controls
        self._words = -(-size // 32)
        known = min(size, tokenizer.vocabulary_size)
        pieces = [tokenizer._pieces[index] for index in range(known)] + [b""] * (size - known)
        special = {*self.controls.values(), *tokenizer.stop_ids}
        source = _Tokens(
            tokens=pieces,
            eos_token_id=min(tokenizer.stop_ids),
            bos_token_id=None,
            special_token_ids=sorted(index for index in special if index < size),
            encode=tokenizer.encode,
        )
        self._tokens = LLTokenizer(TokenizerWrapper(source), eos_token=sorted(tokenizer.stop_ids))

    def compile(self, grammar: str, executor: Executor) -> Callable[[], "GrammarConstraint"]:
        """Return what makes a constraint for each reply. This may take a second, GIL released."""
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"Schemas may have {MAX_GRAMMAR_CHARACTERS:,} characters in all.")
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        _next_mask(matcher)
        return lambda: GrammarConstraint(matcher.deep_copy(), self._words, executor)


class _Tokens(SimpleNamespace):
    """What `TokenizerWrapper` takes: the attributes of a tokenizer, which it also calls."""

    def __call__(self, text: bytes) -> list[int]:
        return list(self.encode(text.decode()))


class GrammarConstraint:
    """One reply's place in a grammar. Masks that prove costly are left to `executor`."""

    def __init__(self, matcher: LLMatcher, words: int, executor: Executor) -> None:
        self._matcher, self._words, self._executor = matcher, words, executor
        self._mask = _next_mask(self._matcher)
        self._pending: Future[None] | None = None
        self._allowance = _ALLOWANCE
        self._error: InputError | None = None
        self.complete = False

    def ready(self) -> bool:
        return self._pending is None or self._pending.done()

    def mask(self) -> NDArray[np.uint32]:
        if self._error is not None:  # The grammar has become too costly to follow.
            raise self._error
        return self._mask[: self._words]  # llguidance's may have one to spare.

    def accept(self, token: int) -> None:
        self._allowance = min(_ALLOWANCE, self._allowance + _ALLOWANCE_PER_TOKEN)
        if self._allowance > 0:
            self._advance(token)
        else:
            self._pending = self._executor.submit(self._advance, token)

    def _advance(self, token: int) -> None:
        start = time.thread_time()
        self._matcher.consume_token(token)
        try:
            self._mask = _next_mask(self._matcher)
            self.complete = self._matcher.is_stopped()
        except InputError as error:
            self._error = error
        self._allowance -= time.thread_time() - start


def _next_mask(matcher: LLMatcher) -> NDArray[np.uint32]:
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)
    if matcher.is_error():
        reason = matcher.get_error().strip().splitlines()[0][:300]
        reason = reason.rpartition("JSON schema: ")[2]  # Before that is a place in our grammar.
        raise InputError(f"The schema can't be enforced: {reason}")
    return mask
