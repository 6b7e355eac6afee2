"""A log of what a device and its host did, for profiles. It does not make either of them wait."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from fucina.device.kernel import Launch

T = TypeVar("T")
Interval = tuple[float, float]
"""A start and an end, in the seconds of `time.perf_counter`."""
Later = Callable[[], Sequence[Interval]]
"""Waits for some work of a device, and returns when each part of it ran."""


@dataclass(frozen=True)
class Span:
    """The device runs a `kernel` or a `copy`. The host does `work`, or makes a `call` to it."""

    kind: Literal["kernel", "copy", "work", "call"]
    name: str
    start: float
    end: float
    launch: Launch | None = None
    nbytes: int = 0


@dataclass
class Trace:
    on: bool = False
    _spans: list[Span] = field(default_factory=list)
    _replays: list[tuple[Sequence[Launch], Later]] = field(default_factory=list)
    _copies: list[tuple[str, int, Later]] = field(default_factory=list)

    @contextmanager
    def host(self, kind: Literal["work", "call"], name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._spans.append(Span(kind, name, start, time.perf_counter()))

    def waiting(self, wait: Callable[[], T]) -> Callable[[], T]:
        """Return `wait`, with its time logged as a call to the device."""

        def logged() -> T:
            with self.host("call", "wait"):
                return wait()

        return logged

    def add_replay(self, launches: Sequence[Launch], intervals: Later) -> None:
        self._replays.append((launches, intervals))

    def add_copy(self, name: str, nbytes: int, interval: Later) -> None:
        self._copies.append((name, nbytes, interval))

    def take(self) -> list[Span]:
        """Wait for the device, and hand over all that was logged since the last time."""
        spans = self._spans
        for launches, intervals in self._replays:
            for launch, (start, end) in zip(launches, intervals(), strict=True):
                spans.append(Span("kernel", launch.kernel.name, start, end, launch))
        for name, nbytes, interval in self._copies:
            spans += [Span("copy", name, start, end, nbytes=nbytes) for start, end in interval()]
        self._spans, self._replays, self._copies = [], [], []
        return sorted(spans, key=lambda span: (span.start, -span.end))
