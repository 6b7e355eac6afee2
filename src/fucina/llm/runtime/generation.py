"""A reply, as it is produced and once it is finished."""

import time
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol, Self

from fucina.device.buffer import Array
from fucina.llm.runtime.sampling import Sampler
from fucina.llm.runtime.scores import LogProbabilities, Observer, TokenScore
from fucina.llm.text import TextStream

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Generation:
    """A finished reply."""

    text: str
    """It ends before a stop token or a stop string."""
    token_ids: list[int]
    """A stop token is not among them, but the tokens that spelled a stop string are."""
    finish_reason: FinishReason
    """`stop` after a stop token or string; `length` where `max_tokens` or the context ran out."""
    prompt_tokens: int
    """The length of the prompt, with all that a chat template adds."""
    cached_tokens: int
    """Those of the prompt that were not computed again."""
    prompt_seconds: float
    """Until the first token was drawn."""
    decode_seconds: float
    """From then until the last token, any time that a stream's reader took included."""
    decode_steps: int
    """The tokens drawn in `decode_seconds`: all but the first, and a stop token too."""


class Constraint(Protocol):
    """Limits the tokens of a reply. A `FucinaError` from it fails that reply alone."""

    @property
    def complete(self) -> bool:
        """Whether the reply must end here."""

    def ready(self) -> bool:
        """Tell whether `mask` can answer at once. Until it can, steps go on without the reply."""

    def mask(self) -> Array | None:
        """Return uint32 `[ceil(vocabulary / 32)]`, where a set bit allows a token; None for all."""

    def accept(self, token: int) -> None:
        """Take the token that was chosen, unless that is a stop token."""


class Reply:
    """A reply in progress, of at most `limit` tokens. It decides when it is finished.

    The scheduler's thread writes it. Other threads may read it, since its lists only grow and
    `done` is set last.
    """

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        limit: int,
        text: TextStream | None = None,
        stop_ids: Collection[int] = (),
        constraint: Constraint | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.prompt, self.sampler = prompt, sampler
        self.constraint, self.observer = constraint, observer
        self.left = limit
        """How many more tokens it takes at most."""
        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        self.finish_reason: FinishReason = "length"
        self.cached_tokens = 0
        self.read_tokens = 0
        """How far the model has come in the prompt."""
        self.error: BaseException | None = None
        self.cancelled = False
        # A reply of no tokens still runs, if its observer wants the scores of its prompt.
        self.done = not limit and (observer is None or observer.position >= len(prompt) - 1)
        self._text, self._stop_ids = text, stop_ids
        self._draws = 0
        self._started = self._first_draw = self._last_draw = 0.0

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string if self._text else None

    @property
    def logprobs(self) -> list[TokenScore]:
        """The scores so far: of the prompt from its second token on, if asked, then the reply's."""
        return self.observer.scores if isinstance(self.observer, LogProbabilities) else []

    def start(self, cached_tokens: int) -> None:
        if not self._started:  # A preempted reply is started again.
            self._started = self._first_draw = self._last_draw = time.perf_counter()
            self.cached_tokens = self.read_tokens = cached_tokens

    def take(self, token: int, logits: Array | None = None) -> None:
        """Take the next token, and for the observer, the logits that it was drawn from."""
        self._last_draw = time.perf_counter()
        if not self._draws:
            self._first_draw = self._last_draw
        self._draws += 1
        if self.left:
            self.left -= 1
            self.sampler.accept(token)
            if token in self._stop_ids or self._append(token, logits):
                self.left, self.finish_reason = 0, "stop"
        if not self.left:
            if self._text and (held := self._text.finish()):
                self.pieces.append(held)
            self.done = True

    def end(self, error: BaseException | None = None) -> None:
        """End it early: with an error, or because it was cancelled."""
        self.error, self.left = error, 0
        self.done = True

    def result(self) -> Generation:
        if self.error is not None:
            raise self.error
        return Generation(
            text="".join(self.pieces),
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            prompt_seconds=self._first_draw - self._started,
            decode_seconds=self._last_draw - self._first_draw,
            decode_steps=max(self._draws - 1, 0),
        )

    def _append(self, token: int, logits: Array | None) -> bool:
        """Add a token that is no stop token, and tell whether it ends the reply."""
        if self.observer and logits is not None:
            self.observer.observe(logits, token)
        self.token_ids.append(token)
        if self._text and (piece := self._text.push(token)):
            self.pieces.append(piece)
        if self.constraint:
            self.constraint.accept(token)
        return self.stop_string is not None or bool(self.constraint and self.constraint.complete)


class Stream(Iterator[str]):
    """Yields a reply's text piece by piece. Leaving a `with` block closes it."""

    def __init__(self, pieces: Generator[str, None, Generation]) -> None:
        self._pieces = pieces
        self._result: Generation | None = None

    @property
    def result(self) -> Generation | None:
        """The finished reply, once all of its text has been read. Until then, None."""
        return self._result

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self._result = self._result or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Abandon the reply, and free its memory."""
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
