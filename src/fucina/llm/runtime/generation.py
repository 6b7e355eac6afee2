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


@dataclass(frozen=True)
class Generation:
    """A finished reply.

    `finish_reason` is `stop` after a stop token or stop string, and `length` where `max_tokens` or
    the context ran out. A stop token is in neither `text` nor `token_ids`. A stop string is not in
    `text`, but the tokens that spelled it are in `token_ids`.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that were not computed again."""
    prompt_seconds: float
    """Until the first token was drawn."""
    decode_seconds: float
    """From then until the last token, any time that a stream's reader took included."""
    decode_steps: int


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
            "".join(self.pieces),
            self.token_ids,
            self.finish_reason,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            prompt_seconds=self._first_draw - self._started,
            decode_seconds=self._last_draw - self._first_draw,
            decode_steps=max(self._draws - 1, 0),
        )

    def _append(self, token: int, logits: Array | None) -> bool:
        """Tell whether the token ends the reply."""
        if self.observer and logits is not None:
            self.observer.observe(logits, token)
        self.token_ids.append(token)
        if self._text and (piece := self._text.push(token)):
            self.pieces.append(piece)
        if self.constraint:
            self.constraint.accept(token)
        return self.stop_string is not None or bool(self.constraint and self.constraint.complete)


class Stream(Iterator[str]):
    """Yields a reply's text piece by piece. `result` is set once all of it has been read."""

    def __init__(self, pieces: Generator[str, None, Generation]) -> None:
        self._pieces = pieces
        self.result: Generation | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.result = self.result or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Abandon the reply, and free its memory."""
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
