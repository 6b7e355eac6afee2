"""Results as tables of text, which the terminal and the HTML report both show."""

from collections.abc import Sequence
from dataclasses import dataclass

from fucina.evidence.ab import Comparison
from fucina.evidence.audit import TIERS, Audit, Trial
from fucina.evidence.profile import Profile, Row
from fucina.evidence.statistics import CONFIDENCE, Estimate
from fucina.evidence.variants import HOST, IDLE
from fucina.sizes import format_bytes

_SMALL_SHARE = 0.002  # Kernels and copies under this share one row.


@dataclass(frozen=True)
class Section:
    title: str
    rows: Sequence[Sequence[str]]
    """The first names the columns."""
    notes: Sequence[str] = ()


def of_profile(profile: Profile) -> list[Section]:
    rows: list[tuple[str, ...]] = [
        ("", "calls", "ms", "share", "GB/s", "of limit", "Gop/s", "of limit", "bound by")
    ]
    small = [r for r in profile.rows if r.share < _SMALL_SHARE and r.kind in ("kernel", "copy")]
    small = small if len(small) > 1 else []
    rows += [_profile_row(row) for row in profile.rows if row not in small]
    if small:
        rows.append(_profile_row(_merged(small)))
    limits = profile.limits
    rates = ", ".join(
        f"{r / 1e9:,.0f} Gop/s in {k}" for k, r in limits.operations_per_second.items()
    )
    notes = [
        f"A round is {profile.round}. It takes {profile.seconds * 1e3:,.2f} ms; "
        f"this is the mean of {profile.rounds}.",
        f"Tracing changes that time by {_interval(profile.overhead)}.",
        f"Measured limits: {format_bytes(limits.bytes_per_second)}/s, {rates}, "
        f"{limits.launch_seconds * 1e6:.2g} µs a launch.",
    ]
    return [Section("Where the time goes", rows, notes)]


def of_comparison(comparison: Comparison) -> list[Section]:
    changes = [("stage", "A", "B"), *((key, *pair) for key, pair in comparison.changes.items())]
    notes = [f"Risk: {comparison.risk}." if comparison.changes else "A and B are the same."]
    if timing := comparison.timing:
        a, b = (f"{seconds * 1e3:,.2f} ms" for seconds in timing.seconds)
        notes.append(f"A round takes {a} with A and {b} with B, in {timing.pairs} pairs.")
        notes.append(f"Change in time: {_interval(timing.change)}, at {CONFIDENCE:.0%} confidence.")
    notes += [f"Gate on {gate.name}: {gate.outcome}; {gate.detail}." for gate in comparison.gates]
    notes.append(f"Verdict: {comparison.verdict}; {comparison.reason}.")
    return [Section("", changes if comparison.changes else (), notes)]


def of_audit(audit: Audit) -> list[Section]:
    sections = of_profile(audit.profile)
    header = ("variant", "share", "kernel gain", "predicted", "measured", "interval", "why")
    for tier in TIERS:
        if rows := [_trial_row(trial) for trial in audit.trials if trial.tier == tier]:
            sections.append(Section(tier.capitalize(), [header, *rows]))
    if audit.together:
        (together,) = of_comparison(audit.together)
        sections.append(Section("The winners together", together.rows, together.notes))
    ceilings = [
        (each.row, f"{each.share:.1%}", f"{each.of_limit:.0%}", each.bound, f"{each.gain:.1%}")
        for each in audit.ceilings
    ]
    notes = [
        "A gain is a share of the wall time that is saved. A prediction is share × kernel gain.",
        f"The audit took {audit.seconds:.0f} s of its budget of {audit.budget:g} s.",
    ]
    if any(trial.baseline for trial in audit.trials):
        notes.insert(1, "A variant with * was measured on top of earlier winners.")
    if not ceilings:
        return [*sections, Section("", (), notes)]
    rows = [("", "share", "of limit", "bound by", "ceiling"), *ceilings]
    return [*sections, Section("The most that a new kernel could gain", rows, notes)]


def _merged(rows: Sequence[Row]) -> Row:
    calls, seconds = sum(row.calls for row in rows), sum(row.seconds for row in rows)
    share = sum(row.share for row in rows)
    return Row("kernel", f"{len(rows)} smaller rows", "", calls, seconds, share)


def _profile_row(row: Row) -> tuple[str, ...]:
    def rate(amount: float) -> str:
        return f"{amount / row.seconds / 1e9:,.1f}" if amount and row.seconds else ""

    label, bound = row.label, str(row.bound or "")
    if row.kind == "host":
        label = label if label == HOST else f"host: {label}"
        if row.hidden_seconds > row.seconds / 100:
            bound = f"({row.hidden_seconds * 1e3:,.2f} ms more while the device worked)"
    return (
        label,
        "" if row.label in (HOST, IDLE) else f"{row.calls:,.4g}",
        f"{row.seconds * 1e3:,.3f}",
        f"{row.share:.1%}",
        rate(row.bytes),
        f"{row.of_memory:.0%}" if row.of_memory else "",
        rate(row.operations),
        f"{row.of_arithmetic:.0%}" if row.of_arithmetic else "",
        bound,
    )


def _trial_row(trial: Trial) -> tuple[str, ...]:
    timing = trial.comparison.timing if trial.comparison else None
    gains = trial.kernel_gain, trial.predicted_gain, trial.measured_gain
    return (
        f"{trial.stage}={trial.variant}{'*' * bool(trial.baseline)}",
        "" if trial.share is None else f"{trial.share:.1%}",
        *("" if gain is None else f"{gain:+.1%}" for gain in gains),
        f"{-timing.change.high:+.1%} to {-timing.change.low:+.1%}" if timing else "",
        trial.reason,
    )


def _interval(estimate: Estimate) -> str:
    return f"{estimate.value:+.1%} ({estimate.low:+.1%} to {estimate.high:+.1%})"
