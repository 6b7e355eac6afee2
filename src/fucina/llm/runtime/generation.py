"""A reply, as it is produced and once it is finished."""

import time
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from typing import Literal, Self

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


class Stream(Iterator[str]):
    """Yields a reply's text piece by piece. `result` is set once the last piece has been taken."""

    def __init__(
        self,
        tokens: Generator[int, None, None],
        text: TextStream | None,
        stop_ids: Collection[int],
        prompt_tokens: int,
    ) -> None:
        self.result: Generation | None = None
        self._pieces = _spell(tokens, text, stop_ids, prompt_tokens)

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


def _spell(
    tokens: Generator[int, None, None],
    text: TextStream | None,
    stop_ids: Collection[int],
    prompt_tokens: int,
) -> Generator[str, None, Generation]:
    token_ids: list[int] = []
    pieces: list[str] = []
    moments = [time.perf_counter()]  # The start, and then each draw.
    reason: FinishReason = "length"
    try:
        for token in tokens:
            moments.append(time.perf_counter())
            stops = token in stop_ids
            piece = "" if stops or text is None else text.push(token)
            token_ids += [] if stops else [token]
            if piece:
                pieces.append(piece)
                yield piece
            if stops or (text is not None and text.stopped):
                reason = "stop"
                break
    finally:
        tokens.close()
    if text is not None and (rest := text.finish()):
        pieces.append(rest)
        yield rest
    first = moments[:2][-1]
    times = first - moments[0], moments[-1] - first, len(moments[2:])
    return Generation("".join(pieces), token_ids, reason, prompt_tokens, *times)
