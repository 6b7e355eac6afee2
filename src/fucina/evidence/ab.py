"""Two sets of variants in one process: which is faster, and is it as good?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from fucina.errors import NumericalError
from fucina.evidence.gates import Gate, overall
from fucina.evidence.timing import Timing, interleave, time_round
from fucina.evidence.variants import Choices
from fucina.evidence.workload import Run, Workload

Verdict = Literal["accept", "reject", "inconclusive"]


@dataclass(frozen=True)
class Comparison:
    changes: Mapping[str, tuple[str, str]]
    """For each stage that differs, the choices of A and of B."""
    risk: str
    timing: Timing | None
    gates: Sequence[Gate]
    verdict: Verdict
    """On replacing A with B."""
    reason: str


def compare(
    workload: Workload, a: Choices, b: Choices, seconds: float, checks: Sequence[Gate] = ()
) -> Comparison:
    """Time both for `seconds`, and give the gates as long. What failed `checks` is not run."""
    if checks and overall(checks) != "passed":
        return conclude(a, b, None, checks)
    try:
        timing = time_runs(workload, *start_runs(workload, a, b), seconds)
        gates = workload.judge(a, b, b.risk_against(a), seconds)
    except NumericalError as error:
        return conclude(a, b, None, [*checks, Gate("finite results", "failed", str(error))])
    return conclude(a, b, timing, [*checks, *(gates or [Gate("quality", "undecided", "no gate")])])


def start_runs(workload: Workload, a: Choices, b: Choices) -> tuple[Run, Run]:
    """Each has had a first round, which compiles, and touches memory for the first time."""
    runs = workload.start(a), workload.start(b)
    for run in runs:
        time_round(run, workload.device)
    return runs


def time_runs(workload: Workload, a: Run, b: Run, seconds: float) -> Timing:
    device = workload.device
    return interleave(partial(time_round, a, device), partial(time_round, b, device), seconds)


def conclude(a: Choices, b: Choices, timing: Timing | None, gates: Sequence[Gate]) -> Comparison:
    before, after = a.described(), b.described()
    pairs = {key: (before.get(key, "shipped"), after.get(key, "shipped")) for key in before | after}
    changes = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
    return Comparison(changes, str(b.risk_against(a)), timing, gates, *_verdict(timing, gates))


def _verdict(timing: Timing | None, gates: Sequence[Gate]) -> tuple[Verdict, str]:
    if failed := [gate for gate in gates if gate.outcome == "failed"]:
        return "reject", f"it fails the gate on {failed[0].name}: {failed[0].detail}"
    if timing and timing.finding in ("slower", "the same"):
        return "reject", "it is slower" if timing.finding == "slower" else "it gains under 2%"
    if timing and timing.finding == "unresolved":
        return "inconclusive", "the change in time is within the noise"
    if timing and overall(gates) == "passed":
        return "accept", "it is faster, and passes its gates"
    open_gates = "; ".join(f"{g.name}: {g.detail}" for g in gates if g.outcome == "undecided")
    return "inconclusive", f"its quality is undecided ({open_gates or 'no gate ran'})"
