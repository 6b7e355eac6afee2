"""A reply, as it is produced and once it is finished."""

import time
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from fucina.llm.runtime.sampling import Sampler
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
    prompt_seconds: float
    """Until the first token was drawn."""
    decode_seconds: float
    """From then until the last token, any time that a stream's reader took included."""
    decode_steps: int


class Reply:
    """A reply in progress, of at most `limit` tokens. It decides when it is finished."""

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        limit: int,
        text: TextStream | None = None,
        stop_ids: Collection[int] = (),
    ) -> None:
        self.prompt, self.sampler = prompt, sampler
        self.left = limit
        """How many more tokens it takes at most."""
        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        self._text, self._stop_ids = text, stop_ids
        self._reason: FinishReason = "length"
        self._moments: list[float] = []  # The start, and then each draw.

    def start(self) -> None:
        self._moments = [time.perf_counter()]

    def take(self, token: int) -> None:
        self._moments.append(time.perf_counter())
        self.left -= 1
        if token not in self._stop_ids:
            self.token_ids.append(token)
            self.sampler.accept(token)
            self._add_text(self._text.push(token) if self._text else "")
        if token in self._stop_ids or (self._text and self._text.stopped):
            self.left, self._reason = 0, "stop"
        if self._text and not self.left:
            self._add_text(self._text.finish())

    def result(self) -> Generation:
        start, first, *later = self._moments or (0.0, 0.0)
        return Generation(
            "".join(self.pieces),
            self.token_ids,
            self._reason,
            prompt_tokens=len(self.prompt),
            prompt_seconds=first - start,
            decode_seconds=max(later, default=first) - first,
            decode_steps=len(later),
        )

    def _add_text(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)


class Stream(Iterator[str]):
    """Yields a reply's text piece by piece. `result` is set once the reply is finished."""

    def __init__(self, reply: Reply, steps: Generator[None, None, None]) -> None:
        self._reply, self._steps, self._sent = reply, steps, 0

    @property
    def result(self) -> Generation | None:
        return None if self._reply.left else self._reply.result()

    def __next__(self) -> str:
        while self._sent == len(self._reply.pieces):
            next(self._steps)
        self._sent += 1
        return self._reply.pieces[self._sent - 1]

    def close(self) -> None:
        """Abandon the reply, and free its memory."""
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
