"""Times two things in turns, so that whatever drifts does the same to both."""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fucina.device import Device
from fucina.evidence.statistics import Estimate, trimmed_interval
from fucina.evidence.workload import Run

LEAST_PAIRS, MOST_PAIRS = 6, 400
LEAST_CHANGE = 0.01
"""Where two copies of one program lie in memory can move their times by nearly this much."""

Finding = Literal["faster", "slower", "the same", "unresolved"]


@dataclass(frozen=True)
class Timing:
    finding: Finding
    change: Estimate
    """Of the second's time against the first's: −0.1 is a tenth less."""
    pairs: int
    seconds: tuple[float, float]
    """The median round of each."""


def time_round(run: Run, device: Device) -> float:
    run.prepare()
    device.synchronize()
    start = time.perf_counter()
    run.advance()
    device.synchronize()
    return time.perf_counter() - start


def interleave(
    a: Callable[[], float], b: Callable[[], float], seconds: float, least: int = LEAST_PAIRS
) -> Timing:
    """Call both in pairs for `seconds`, and compare the times that they return.

    Every two pairs go ABBA or BAAB, at random: neither a trend nor a rhythm favours one. The end
    never depends on the results so far, which would make false alarms more frequent.
    """
    order, start = random.Random(0), time.perf_counter()
    pairs: list[tuple[float, float]] = []

    def has_time_for_two_more() -> bool:
        return (time.perf_counter() - start) * (1 + 2 / len(pairs)) < seconds

    while len(pairs) < least or (len(pairs) < MOST_PAIRS and has_time_for_two_more()):
        for a_first in order.sample([True, False], 2):
            pairs.append((a(), b()) if a_first else (b(), a())[::-1])
    ratio = trimmed_interval([math.log(second / first) for first, second in pairs])
    change = Estimate(*map(math.expm1, (ratio.value, ratio.low, min(ratio.high, 20))))
    first, second = (statistics.median(times) for times in zip(*pairs, strict=True))
    return Timing(_finding(change), change, len(pairs), (first, second))


def _finding(change: Estimate) -> Finding:
    if abs(change.value) >= LEAST_CHANGE and (change.high < 0 or change.low > 0):
        return "faster" if change.value < 0 else "slower"
    return "the same" if max(-change.low, change.high) < 2 * LEAST_CHANGE else "unresolved"
