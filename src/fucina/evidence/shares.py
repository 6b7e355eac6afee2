"""Divides the wall time of traced rounds among kernels, copies, the host and gaps, without rest.

Each moment goes to one row. If the device is at work, that is what it works on. If not, it is the
host's work, which the device then waits for; or it is idle, if the host is inside a call to it.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import numpy as np

from fucina.device import Device
from fucina.device.trace import Span, Trace
from fucina.evidence.variants import HOST, IDLE
from fucina.evidence.workload import Arithmetic, Cost, Run

Kind = Literal["kernel", "copy", "host", "idle"]
MOST_SPANS = 100_000


@dataclass
class Total:
    calls: int = 0
    seconds: float = 0.0
    hidden_seconds: float = 0.0
    """The host's time while the device was at work. Removing it would save nothing."""
    bytes: float = 0.0
    operations: dict[Arithmetic, float] = field(default_factory=dict)


@contextmanager
def tracing(device: Device) -> Iterator[None]:
    """Runs that start inside the block can be traced."""
    before, device.trace = device.trace, device.trace or Trace()
    try:
        yield
    finally:
        device.trace = before


class Shares:
    """The totals of a run's traced rounds, by kind, name and shape."""

    def __init__(self, run: Run, device: Device) -> None:
        self._run, self._device = run, device
        self.totals: dict[tuple[Kind, str, str], Total] = {}
        self.rounds, self.seconds = 0, 0.0
        self.spans: list[Span] = []
        """Those of the first rounds."""

    def add_round(self) -> float:
        """Trace a round, and return its wall time."""
        trace = self._device.trace
        assert trace is not None
        self._run.prepare()
        self._device.synchronize()
        trace.on = True
        try:
            with trace.host("work", HOST):
                start = time.perf_counter()
                self._run.advance()
                with trace.host("call", "wait"):
                    self._device.synchronize()
                seconds = time.perf_counter() - start
        finally:
            trace.on = False
            spans = trace.take()
        self._add(spans)
        if not self.spans or len(self.spans) + len(spans) <= MOST_SPANS:
            self.spans += spans
        return seconds

    def seconds_of(self, names: Iterable[str]) -> float:
        """Return the mean seconds that some rows take in a round."""
        wanted = set(names)
        return sum(t.seconds for key, t in self.totals.items() if key[1] in wanted) / self.rounds

    def _add(self, spans: Sequence[Span]) -> None:
        on_host = [span for span in spans if span.kind in ("work", "call")]
        on_device = [span for span in spans if span.kind in ("kernel", "copy")]
        whole = on_host[0]
        moments, busy = self._add_device_work(on_device, whole)
        ends = np.interp([(span.start, span.end) for span in on_host], moments, busy)
        self._add_host_work(on_host, (ends[:, 1] - ends[:, 0]).tolist())
        self.rounds += 1
        self.seconds += whole.end - whole.start

    def _add_device_work(
        self, spans: Sequence[Span], whole: Span
    ) -> tuple[list[float], list[float]]:
        """Return rising moments, and the device's time at work up to each."""
        moments, busy, cost_of = [whole.start], [0.0], cache(self._run.cost)
        for span in spans:
            start = min(max(span.start, moments[-1]), whole.end)
            end = min(max(span.end, start), whole.end)
            moments += start, end
            busy += busy[-1], busy[-1] + end - start
            cost = (cost_of(span.launch) if span.launch else None) or Cost(span.nbytes)
            total = self._total("kernel" if span.launch else "copy", span.name, cost.shape)
            total.calls += 1
            total.seconds += end - start
            total.bytes += cost.bytes
            if cost.operations:
                done = total.operations.get(cost.arithmetic, 0)
                total.operations[cost.arithmetic] = done + cost.operations
        return moments, busy

    def _add_host_work(self, spans: Sequence[Span], overlaps: Sequence[float]) -> None:
        """The spans nest. `overlaps` says how long the device was at work during each."""
        enclosing: list[tuple[Span, Total]] = []
        for span, hidden in zip(spans, overlaps, strict=True):
            while len(enclosing) > 1 and enclosing[-1][0].end <= span.start:
                enclosing.pop()
            works, exposed = span.kind == "work", span.end - span.start - hidden
            total = self._total("host", span.name) if works else self._total("idle", IDLE)
            total.calls += 1
            total.seconds += exposed
            total.hidden_seconds += hidden
            if enclosing:  # A span's time is its own, and no longer that of the one around it.
                _, outer = enclosing[-1]
                outer.seconds -= exposed
                outer.hidden_seconds -= hidden
            enclosing.append((span, total))

    def _total(self, kind: Kind, name: str, shape: str = "") -> Total:
        return self.totals.setdefault((kind, name, shape), Total())
