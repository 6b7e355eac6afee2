"""Tries every unused variant on a real workload, and says which are worth switching on."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from fucina.errors import CapacityError, DeviceError, NumericalError, UnsupportedError
from fucina.evidence.ab import Comparison, conclude, start_runs, time_runs
from fucina.evidence.gates import overall
from fucina.evidence.limits import Limits
from fucina.evidence.profile import Profile, profile
from fucina.evidence.records import without_folders
from fucina.evidence.shares import Shares, tracing
from fucina.evidence.timing import LEAST_CHANGE, LEAST_PAIRS, interleave, time_round
from fucina.evidence.variants import Choices, Risk, Stage, Variant
from fucina.evidence.workload import Run, Workload
from fucina.progress import log

Tier = Literal["switch on now", "needs a full run", "not worth it", "not measured"]
TIERS: tuple[Tier, ...] = ("switch on now", "needs a full run", "not worth it", "not measured")
TOP_SHARE = 0.03
"""A row with this much of the time, and no variant that helps, gets a ceiling."""

_PASSES = (0.6, 0.7, 1.0)
"""The part of the time left that each pass may take. Later ones retry what is still open."""
_LEAST_ROUNDS = 2 * (1 + 1 + 2 + LEAST_PAIRS)  # Of both runs: to warm, to trace and to time.
_PROFILE_ROUNDS = 12
_MOST_SECONDS = 30  # For one trial.


@dataclass(frozen=True)
class Trial:
    stage: str
    variant: str
    summary: str
    tier: Tier
    reason: str
    baseline: Mapping[str, str]
    """The earlier winners, which were on in both runs."""
    share: float | None = None
    kernel_gain: float | None = None
    """The part of the stage's own time that the variant saves."""
    predicted_gain: float | None = None
    comparison: Comparison | None = None

    @property
    def measured_gain(self) -> float | None:
        timing = self.comparison and self.comparison.timing
        return -timing.change.value if timing else None


@dataclass(frozen=True)
class Ceiling:
    """What a perfect kernel would save: its share times its distance from the nearest limit."""

    row: str
    share: float
    bound: str
    of_limit: float
    gain: float


@dataclass(frozen=True)
class Audit:
    profile: Profile
    trials: list[Trial]
    together: Comparison | None
    """The winners, against the start."""
    accepted: Mapping[str, str]
    ceilings: list[Ceiling]
    budget: float
    seconds: float


def audit(
    workload: Workload, start: Choices, limits: Limits, budget: float, spent: float = 0.0
) -> Audit:
    """Keep to `budget` seconds, of which `spent` are gone. The first profile is always made."""
    began = time.perf_counter() - spent
    seconds = min((budget - spent) / 10, _MOST_SECONDS)
    length = _fit_rounds(workload, start, seconds / _PROFILE_ROUNDS)
    measured, _ = profile(workload, start, limits, seconds)
    search = _Search(workload, start, measured, length, began + budget)
    with tracing(workload.device):
        for part in _PASSES:
            search.make_pass(part)
        together = search.confirm()
    search.prefer_untried_defaults()
    workload.shorten_rounds(1)
    trials = sorted(search.trials.values(), key=_rank)
    accepted = {t.stage: t.variant for t in trials if t.tier == "switch on now"}
    ceilings = _ceilings(measured, trials, start)
    seconds = time.perf_counter() - began
    return Audit(measured, trials, together, accepted, ceilings, budget, seconds)


def _ceilings(measured: Profile, trials: list[Trial], start: Choices) -> list[Ceiling]:
    """Return those of the large rows that no variant makes faster, the highest first."""
    faster = [trial for trial in trials if trial.tier in ("switch on now", "needs a full run")]
    helped = {name for trial in faster for name in start.stage(trial.stage).rows}
    ceilings = [
        Ceiling(row.label, row.share, row.bound, row.of_limit, row.share * max(1 - row.of_limit, 0))
        for row in measured.rows
        if row.share >= TOP_SHARE and row.name not in helped and row.bound and row.of_limit
    ]
    return sorted(ceilings, key=lambda ceiling: -ceiling.gain)


def _fit_rounds(workload: Workload, choices: Choices, seconds: float) -> float:
    """Shorten the rounds to `seconds` where that is possible, and return their length."""
    if (shortest := workload.shorten_rounds(0)) == 1:
        return 1
    run = workload.start(choices)
    taken = min(time_round(run, workload.device) for _ in range(2))  # The first compiles.
    return workload.shorten_rounds(shortest * seconds / taken)


def _rank(trial: Trial) -> tuple[int, float]:
    return TIERS.index(trial.tier), -(trial.measured_gain or 0)


class _Search:
    """The trials so far. `measured` had rounds of `length`, and all must be over by `end`."""

    def __init__(
        self, workload: Workload, start: Choices, measured: Profile, length: float, end: float
    ) -> None:
        self._workload, self._start, self._end = workload, start, end
        self._at_start = _LEAST_ROUNDS * measured.seconds / length
        self._least_seconds = self._at_start  # Of a trial with full rounds; learnt as they go.
        least = self._at_start * workload.shorten_rounds(0)
        self._reserve = max(0.12 * self._left(), 1.2 * least)  # For `confirm`.
        self._winners: dict[str, str] = {}
        self.trials: dict[tuple[str, str], Trial] = {}
        shares = {
            stage: sum(row.share for row in measured.rows if row.name in stage.rows)
            for stage in start.stages
        }
        self._candidates = [
            (stage, variant)
            for stage in sorted(shares, key=lambda stage: -shares[stage])
            for variant in stage.variants
            if variant.name != start[stage.name]
        ]
        for stage, variant in self._candidates:
            untried = self._trial(stage, variant, "not measured", "the budget ran out")
            self.trials[stage.name, variant.name] = replace(untried, share=shares[stage])

    def make_pass(self, part: float) -> None:
        """Try each open variant on top of the winners so far. A stage's best joins them at once."""
        todo = [pair for pair in self._candidates if self._is_open(*pair)]
        last = self._end - self._reserve
        end = time.perf_counter() + part * (last - time.perf_counter())
        for index, (stage, variant) in enumerate(todo):
            now = time.perf_counter()
            seconds = min((end - now) / (len(todo) - index), _MOST_SECONDS)
            length = self._workload.shorten_rounds(seconds / self._least_seconds)
            if now + length * self._least_seconds > last:
                break
            log.info("Trying %s=%s", stage.name, variant.name)
            try:
                trial = self._try(stage, variant, seconds, last, length)
            except (CapacityError, DeviceError, UnsupportedError) as error:
                trial = self._trial(stage, variant, "not measured", f"it could not run: {error}")
            except NumericalError as error:
                trial = self._trial(stage, variant, "not worth it", f"it fails: {error}")
            self.trials[stage.name, variant.name] = trial
            if all(later is not stage for later, _ in todo[index + 1 :]):
                self._adopt()
        self._adopt()

    def confirm(self) -> Comparison | None:
        """Measure the winners together. If that speaks against them, none is switched on."""
        if not self._winners:
            return None
        a, b = self._start, self._start.but(self._winners)
        gates = self._workload.judge(a, b, b.risk_against(a), self._left() / 3)
        self._workload.shorten_rounds(self._left() / self._at_start)
        runs = start_runs(self._workload, a, b)
        seconds = min(0.9 * self._left(), _MOST_SECONDS)
        together = conclude(a, b, time_runs(self._workload, *runs, seconds), gates)
        if together.verdict == "reject":
            for key in self._winners.items():
                reason = f"it won alone, but with the other winners {together.reason}"
                self.trials[key] = replace(self.trials[key], tier="needs a full run", reason=reason)
        return together

    def prefer_untried_defaults(self) -> None:
        """To beat a slower start is no reason to replace a default that was not ruled out."""
        for key in self._winners.items():
            default = self._start.stage(key[0]).variants[0].name
            trial = self.trials.get((key[0], default))
            if trial and key[1] != default and trial.tier != "not worth it":
                reason = f"it is faster, but was not shown to be as fast as {default}"
                self.trials[key] = replace(self.trials[key], tier="needs a full run", reason=reason)

    def _left(self) -> float:
        return self._end - time.perf_counter()

    def _is_open(self, stage: Stage, variant: Variant) -> bool:
        """A small stage can matter once a large one has shrunk, and a winner can be beaten."""
        trial = self.trials[stage.name, variant.name]
        if not (trial.comparison and trial.comparison.timing):
            return trial.share is not None  # The others could not run.
        if self._winners.get(stage.name) == variant.name:
            return False
        timing, moved = trial.comparison.timing, trial.baseline != self._winners
        if timing.finding == "slower" or overall(trial.comparison.gates) == "failed":
            return False
        return timing.finding == "unresolved" or (moved and trial.tier != "needs a full run")

    def _adopt(self) -> None:
        """Make the best of each stage's wins its winner, and mark the others as beaten."""
        for stage in self._start.stages:
            own = (trial for trial in self.trials.values() if trial.stage == stage.name)
            wins = [trial for trial in own if trial.tier == "switch on now"]
            # One that was measured against the last winner has beaten it.
            if not (new := [t for t in wins if t.variant != self._winners.get(stage.name)]):
                continue
            best = _best(new)
            for loser in wins:
                if loser is not best:
                    reason = f"{best.variant} is as fast or faster"
                    beaten = replace(loser, tier="not worth it", reason=reason)
                    self.trials[stage.name, loser.variant] = beaten
            self._winners[stage.name] = best.variant
            self._least_seconds *= 1 - (best.measured_gain or 0)

    def _try(
        self, stage: Stage, variant: Variant, seconds: float, last: float, length: float
    ) -> Trial:
        """Take about `seconds`, with rounds of `length`, and be done with the gates by `last`."""
        began, workload = time.perf_counter(), self._workload
        a = self._start.but(self._winners)
        b = a.but({stage.name: variant.name})
        runs = start_runs(workload, a, b)
        share, kernel_gain = self._stage_gain(stage, *runs, seconds / 6)
        timing = time_runs(workload, *runs, began + 0.85 * seconds - time.perf_counter())
        del runs
        if timing.pairs == LEAST_PAIRS and length == 1:  # It could not have been shorter.
            self._least_seconds = (self._least_seconds + time.perf_counter() - began) / 2
        gates = []
        if timing.finding == "faster":
            allowed = min(max(seconds, 1), (last - time.perf_counter()) / 2)
            gates = workload.judge(a, b, b.risk_against(a), allowed)
        comparison = conclude(a, b, timing, gates)
        return replace(
            self._trial(stage, variant, *_tier(comparison, stage, variant)),
            share=share,
            kernel_gain=kernel_gain,
            predicted_gain=share * kernel_gain,
            comparison=comparison,
        )

    def _stage_gain(self, stage: Stage, a: Run, b: Run, seconds: float) -> tuple[float, float]:
        """Return the stage's share in `a`, and the part of that which `b` saves."""
        device = self._workload.device
        for run in (a, b):
            Shares(run, device).add_round()  # A GPU prepares its timers.
        before, after = Shares(a, device), Shares(b, device)
        interleave(before.add_round, after.add_round, seconds, least=2)
        old, new = before.seconds_of(stage.rows), after.seconds_of(stage.rows)
        return old * before.rounds / before.seconds, 1 - new / old if old > 0 else 0.0

    def _trial(self, stage: Stage, variant: Variant, tier: Tier, reason: str) -> Trial:
        names = stage.name, variant.name, variant.summary
        return Trial(*names, tier, without_folders(reason), dict(self._winners))


def _best(wins: list[Trial]) -> Trial:
    """Among those that cannot be told apart from the fastest, the nearest to the default wins."""
    changes = [t.comparison.timing.change for t in wins if t.comparison and t.comparison.timing]
    bar = min(change.high for change in changes)
    return next(trial for trial, change in zip(wins, changes, strict=True) if change.low <= bar)


def _tier(comparison: Comparison, stage: Stage, variant: Variant) -> tuple[Tier, str]:
    if comparison.verdict == "accept":
        if stage.option:
            reason = f"it is faster and passes a short gate; choose it with {stage.option}"
            return "needs a full run", reason
        # A stored choice holds for every model or scene, and the gate has seen only one.
        if variant.risk is Risk.LOWER_PRECISION and variant is not stage.variants[0]:
            return "needs a full run", "it is faster and passes a short gate, at lower precision"
        return "switch on now", comparison.reason
    if comparison.verdict == "inconclusive" and (timing := comparison.timing):
        if timing.finding == "faster":
            return "needs a full run", comparison.reason
        if timing.change.low < -2 * LEAST_CHANGE:  # It may yet be worth it.
            return "not measured", comparison.reason
    return "not worth it", comparison.reason
