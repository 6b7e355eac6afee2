"""An audit as one HTML page, which needs no other file and runs no script."""

from dataclasses import dataclass
from pathlib import Path

import jinja2

from fucina.evidence import tables
from fucina.evidence.audit import Audit
from fucina.evidence.records import Record

_BARS = 16
_WIDEST_LOSS = 0.5  # A slower variant runs off the chart, so that the gains stay readable.


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float

    def at(self, value: float) -> float:
        """Return a value's place, in percent of the chart's width."""
        clipped = min(max(value, self.low), self.high)
        return round(100 * (clipped - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[float]:
        step = next(s for s in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5) if self.high - self.low <= 7 * s)
        ticks = (step * i for i in range(-10, 11))
        return [tick for tick in ticks if self.low <= tick <= self.high]


def render_report(record: Record) -> str:
    audit = record.results
    assert isinstance(audit, Audit)
    timings = {
        f"{trial.stage}={trial.variant}": (trial, trial.comparison.timing)
        for trial in audit.trials
        if trial.comparison and trial.comparison.timing
    }
    gains = [g or 0 for t, _ in timings.values() for g in (t.predicted_gain, t.measured_gain)]
    margin = 0.01 + 0.1 * max((min(abs(gain), _WIDEST_LOSS) for gain in gains), default=0)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    profile, *others = tables.of_audit(audit)
    return template.render(
        record=record,
        audit=audit,
        rows=audit.profile.rows[:_BARS],
        shares=_Axis(0, 1.02 * audit.profile.rows[0].share),
        timings=timings,
        gains=_Axis(max(min([0, *gains]), -_WIDEST_LOSS) - margin, max([0, *gains]) + margin),
        sections=[*others, profile],
    )
