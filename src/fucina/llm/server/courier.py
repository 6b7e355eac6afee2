"""Tells the HTTP loop which replies a model's thread has changed."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from fucina.llm.runtime.generation import Reply

CPU_PAUSE_SECONDS = 0.025
"""A round of sends takes a core from a model on the CPU, whose other threads then wait for it."""
_SECONDS_PER_SEND = 0.0003
"""Sends hold Python's lock, which the model's thread needs to keep a GPU fed. This spaces them."""


class Courier:
    """It calls `deliver` on the loop, a `pause` or more apart, but at once for a start or end."""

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
        pause = max(self._pause, (len(changed) - 1) * _SECONDS_PER_SEND)
        if changed and pause:
            self._next_round = self._loop.call_later(pause, self._round)
        self._deliver(list(changed))


def tell(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The loop is gone, after a forced exit.
        loop.call_soon_threadsafe(callback)
