"""Moments of a stream, told by the host's clock."""

import time
from typing import Any

from cuda.bindings import driver as cu

from fucina.device.cuda.driver import Stream, checked


class Event:
    def __init__(self, stream: Stream) -> None:
        with stream:
            self.handle = checked(cu.cuEventCreate(0))
        stream.context.release_with(self, cu.cuEventDestroy, self.handle)


def seconds_between(start: Any, end: Any) -> float:
    return float(checked(cu.cuEventElapsedTime(start, end))) / 1e3


class Clock:
    """Dates events back from an anchor: a later one, at which the host and the GPU met.

    The driver gives intervals in float32, so a distant anchor would lose the microseconds.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._marks = self._anchored_marks = 0
        self._anchor: tuple[Event, float] | None = None

    def mark(self) -> Event:
        """Return an event that happens when the work asked so far is done."""
        event = Event(self._stream)
        with self._stream as stream:
            checked(cu.cuEventRecord(event.handle, stream))
        self._marks += 1
        return event

    def date(self, event: Event) -> float:
        """Wait for the stream, and return the `perf_counter` at which a mark happened."""
        with self._stream as stream:
            if self._anchor is None or self._anchored_marks < self._marks:
                checked(cu.cuStreamSynchronize(stream))
                anchor = self.mark()
                checked(cu.cuEventSynchronize(anchor.handle))
                self._anchor, self._anchored_marks = (anchor, time.perf_counter()), self._marks
            anchor, then = self._anchor
            return then - seconds_between(event.handle, anchor.handle)
