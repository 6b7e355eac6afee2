"""Launches as a list of dispatches. A command buffer runs once, so each replay encodes one."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from fucina.device.base import Program
from fucina.device.kernel import Launch
from fucina.device.trace import Later
from fucina.device.webgpu.clock import Clock
from fucina.device.webgpu.native import Dispatch
from fucina.device.webgpu.queue import Queue

Bind = Callable[[Sequence[Launch]], list[list[Dispatch]]]

_MOST_LENGTHY = 8
"""Systems reset a GPU that spends a few seconds on one submission, as a small one would on a
prompt's step. So a submission has only so many kernels with the constant `LENGTHY`."""


class WebGpuProgram(Program):
    def __init__(self, queue: Queue, clock: Clock, bind: Bind, launches: Sequence[Launch]) -> None:
        super().__init__(launches)
        self._queue, self._clock, self._bind = queue, clock, bind
        self._bound_at = -1
        self._replayed = False
        self._encoded: list[Any] = []
        with queue:
            self._refresh()

    def replay(self) -> None:
        """From the second on, it encodes the next replay while this one runs."""
        with self._queue as queue:
            self._refresh()
            encoded, self._encoded = self._encoded or self._encode(), []
            for commands in encoded:
                queue.submit(commands)
            if self._replayed:
                self._encoded = self._encode()
            self._replayed = True

    def time(self, repeats: int = 1) -> float:
        with self._queue:
            self._refresh()
            dispatches = list(chain.from_iterable(self._by_launch))
            ((start, end),) = self._clock.run([dispatches * repeats])()
        return (end - start) / repeats

    def time_launches(self) -> list[float]:
        return [end - start for start, end in self.replay_timed()()]

    def replay_timed(self) -> Later:
        """Metal stamps only the ends of a pass, so each launch gets a pass of its own."""
        with self._queue:
            self._refresh()
            return self._clock.run(self._by_launch)

    def _refresh(self) -> None:
        if self._bound_at != self._queue.moves:
            self._encoded = []
            self._by_launch = self._bind(self.launches)
            self._by_submission = _submissions(self.launches, self._by_launch)
            self._bound_at = self._queue.moves

    def _encode(self) -> list[Any]:
        return [self._queue.encode(dispatches) for dispatches in self._by_submission]


def _submissions(
    launches: Sequence[Launch], by_launch: Sequence[list[Dispatch]]
) -> list[list[Dispatch]]:
    submissions: list[list[Dispatch]] = [[]]
    lengthy = 0
    for launch, dispatches in zip(launches, by_launch, strict=True):
        lengthy += bool(launch.kernel.constants.get("LENGTHY"))
        if lengthy > _MOST_LENGTHY * len(submissions):
            submissions.append([])
        submissions[-1] += dispatches
    return submissions
