"""Tells the HTTP loop which replies a model's thread has changed."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from fucina.llm.runtime.generation import Reply

CPU_PAUSE_SECONDS = 0.025
"""A round of sends takes a core from a model on the CPU, whose other threads then wait for it."""


class Courier:
    """It calls `deliver` on the loop, at most once a `pause`, but at once for a start or an end."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        deliver: Callable[[Sequence[Reply]], None],
        pause: float,
    ) -> None:
        self._loop, self._deliver, self._pause = loop, deliver, pause
        self._changed: deque[Reply] = deque()
        self._next_round: asyncio.TimerHandle | None = None

    def post(self, replies: Sequence[Reply]) -> None:
        """For the model's thread."""
        self._changed.extend(replies)
        if self._next_round is None or any(r.done or len(r.token_ids) == 1 for r in replies):
            tell(self._loop, self._round)

    def _round(self) -> None:
        if self._next_round is not None:
            self._next_round.cancel()
        self._next_round = None  # First, so that whatever this round misses asks for another.
        changed = dict.fromkeys(self._changed.popleft() for _ in range(len(self._changed)))
        if changed and self._pause:
            self._next_round = self._loop.call_later(self._pause, self._round)
        self._deliver(list(changed))


def tell(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The loop is gone, after a forced exit.
        loop.call_soon_threadsafe(callback)
