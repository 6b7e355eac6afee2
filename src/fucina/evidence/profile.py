"""Where the wall time of a real run goes, and how far each kernel is from the device's limits."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from fucina.device.trace import Span
from fucina.evidence.limits import Limits
from fucina.evidence.shares import Kind, Shares, Total, tracing
from fucina.evidence.statistics import Estimate
from fucina.evidence.timing import interleave, time_round
from fucina.evidence.variants import Choices
from fucina.evidence.workload import Workload

Bound = Literal["memory", "cache", "arithmetic", "launch", "neither"]
_NEAR = 0.4
"""A kernel that reaches this much of a limit is said to be bound by it."""


@dataclass(frozen=True)
class Row:
    """Its figures are those of a mean round."""

    kind: Kind
    name: str
    shape: str
    calls: float
    seconds: float
    share: float
    hidden_seconds: float = 0.0
    bytes: float = 0.0
    operations: float = 0.0
    of_memory: float | None = None
    of_arithmetic: float | None = None
    of_limit: float | None = None
    """The least time that the nearest limit allows, over the time taken."""
    bound: Bound | None = None

    @property
    def label(self) -> str:
        return f"{self.name} {self.shape}".strip()


@dataclass(frozen=True)
class Profile:
    round: str
    rounds: int
    seconds: float
    """Of a mean traced round."""
    overhead: Estimate
    """How much longer a round takes for being traced."""
    limits: Limits
    rows: list[Row]


def profile(
    workload: Workload, choices: Choices, limits: Limits, seconds: float
) -> tuple[Profile, list[Span]]:
    """Take turns between plain and traced rounds. Return the profile, and the first spans."""
    device = workload.device
    with tracing(device):
        run = workload.start(choices)
        Shares(run, device).add_round()  # It compiles, and touches memory for the first time.
        shares = Shares(run, device)
        timing = interleave(partial(time_round, run, device), shares.add_round, seconds, least=4)
    choices.require_kernels({name for kind, name, _ in shares.totals if kind == "kernel"})
    rows = [_row(key, total, shares, limits) for key, total in shares.totals.items()]
    rows.sort(key=lambda row: -row.seconds)
    mean = shares.seconds / shares.rounds
    return Profile(workload.round, shares.rounds, mean, timing.change, limits, rows), shares.spans


def perfetto_trace(spans: Sequence[Span], device_name: str) -> str:
    """Return the Trace Event JSON that ui.perfetto.dev opens, with one track for each side."""
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
        for track, name in ((1, "Host"), (2, device_name))
    ]
    device_free = 0  # Slices of a track may nest, and may not overlap.
    for span in spans:
        start, end = (round((moment - spans[0].start) * 1e9) for moment in (span.start, span.end))
        if on_device := span.kind in ("kernel", "copy"):
            start = max(start, device_free)
            end = device_free = max(end, start)
        event = {"ph": "X", "name": span.name, "cat": span.kind, "pid": 1, "tid": 1 + on_device}
        events.append(event | {"ts": start / 1e3, "dur": (end - start) / 1e3})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, separators=(",", ":"))


def _row(key: tuple[Kind, str, str], total: Total, shares: Shares, limits: Limits) -> Row:
    rounds, seconds = shares.rounds, max(total.seconds, 0)
    row = partial(Row, *key, total.calls / rounds, seconds / rounds, seconds / shares.seconds)
    if key[0] == "host":
        return row(hidden_seconds=max(total.hidden_seconds, 0) / rounds)
    if key[0] != "kernel" or not seconds or not (total.bytes or total.operations):
        return row(bytes=total.bytes / rounds)
    rates = limits.operations_per_second
    least: dict[Bound, float] = {
        "memory": total.bytes / limits.bytes_per_second,
        "arithmetic": sum(
            n / rates.get(kind, rates["f32"]) for kind, n in total.operations.items()
        ),
        "launch": total.calls * limits.launch_seconds,
    }
    bound = max(least, key=least.__getitem__)
    reached = least[bound] / seconds
    if reached < _NEAR:
        bound = "neither"
    elif bound == "memory" and reached > 1.1:
        bound = "cache"  # Memory could not have fed it.
    return row(
        bytes=total.bytes / rounds,
        operations=sum(total.operations.values()) / rounds,
        of_memory=least["memory"] / seconds,
        of_arithmetic=least["arithmetic"] / seconds,
        of_limit=reached,
        bound=bound,
    )
