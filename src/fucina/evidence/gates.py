"""Quality gates: whether a variant's results are as good as those that it would replace."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fucina.device.buffer import Array
from fucina.evidence.statistics import mean_interval

Outcome = Literal["passed", "failed", "undecided"]


@dataclass(frozen=True)
class Gate:
    name: str
    outcome: Outcome
    detail: str
    """The figures that decided it, with their limit."""


def overall(gates: Sequence[Gate]) -> Outcome:
    """No gate at all decides nothing."""
    outcomes = {gate.outcome for gate in gates}
    if "failed" in outcomes:
        return "failed"
    return "passed" if outcomes == {"passed"} else "undecided"


def same_bits(name: str, a: Mapping[str, Array], b: Mapping[str, Array]) -> Gate:
    """Require equal bytes in each of the named arrays, none of which may hold NaN."""
    for key, array in a.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            return Gate(name, "failed", f"NaN in {key}")
        if array.shape != b[key].shape or array.tobytes() != b[key].tobytes():
            return Gate(name, "failed", f"the bits of {key} differ")
    return Gate(name, "passed", f"the same bits in {', '.join(a)}")


def close(name: str, a: Mapping[str, Array], b: Mapping[str, Array], limit: float) -> Gate:
    """Require each of the named arrays to differ by at most `limit` of its length (L2)."""
    errors = {}
    for key, array in a.items():
        if array.shape != b[key].shape:
            return Gate(name, "failed", f"the shapes of {key} differ")
        wide = array.astype(np.float64)
        error = float(np.linalg.norm(wide - b[key])) / (float(np.linalg.norm(wide)) or 1e-300)
        errors[key] = np.inf if np.isnan(error) else error
    worst = max(errors, key=errors.__getitem__)
    return at_most(name, errors[worst], limit, f"relative error in {worst}")


def at_most(name: str, value: float, limit: float, unit: str) -> Gate:
    outcome: Outcome = "passed" if value <= limit else "failed"
    return Gate(name, outcome, f"{value:.3g} {unit}; the limit is {limit:.3g}")


def paired_runs(name: str, a: Sequence[float], b: Sequence[float], limit: float, unit: str) -> Gate:
    """Judge scores, where more is better, from runs that share a seed in pairs.

    It passes only if the whole 95% interval loses less than `limit`, and fails only if it loses
    more. The drift, the deviation among the seeds of `a`, shows how fine a limit could be resolved.
    """
    if not np.isfinite([*a, *b]).all():
        return Gate(name, "failed", "a run's score is not finite")
    if len(a) < 2:
        return Gate(name, "undecided", "there was no time for two pairs of runs")
    change = mean_interval([y - x for x, y in zip(a, b, strict=True)], 0.95)
    outcome: Outcome = "undecided"
    if change.low >= -limit:
        outcome = "passed"
    elif change.high < -limit:
        outcome = "failed"
    return Gate(
        name,
        outcome,
        f"{change.value:+.3f} {unit} ({change.low:+.3f} to {change.high:+.3f}, {len(a)} pairs); "
        f"runs drift by ±{statistics.stdev(a):.3f}; the limit is −{limit:g}",
    )
