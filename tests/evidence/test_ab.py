import numpy as np
import pytest

from fucina.errors import NumericalError
from fucina.evidence import gates
from fucina.evidence.ab import compare
from fucina.evidence.statistics import mean_interval, student_quantile, trimmed_interval
from fucina.evidence.timing import interleave
from fucina.evidence.variants import Risk
from tests.evidence.model import Planted, stage


def verdict(clock, factor, seconds=20, loss=0.0, risk=Risk.LOWER_PRECISION):
    times = {"blend": {"a": 0.1, "b": 0.1 * factor}}
    workload = Planted(clock, [stage("blend", "a", "b", risk=risk)], times, {("blend", "b"): loss})
    return compare(workload, workload.defaults, workload.defaults.but({"blend": "b"}), seconds)


@pytest.mark.parametrize(
    ("confidence", "degrees", "published"),
    [(0.95, 1, 12.706), (0.95, 4, 2.776), (0.99, 3, 5.841), (0.99, 10, 3.169), (0.99, 120, 2.617)],
)
def test_students_quantiles(confidence, degrees, published):
    assert student_quantile(confidence, degrees) == pytest.approx(published, abs=2e-3)


@pytest.mark.parametrize("interval", [mean_interval, trimmed_interval])
@pytest.mark.parametrize("count", [6, 30])
def test_an_interval_covers_as_often_as_it_says(interval, count):
    samples = np.random.default_rng(0).normal(size=(600, count))
    covered = [each.low < 0 < each.high for each in (interval(row, 0.9) for row in samples)]
    assert 0.86 < np.mean(covered) < 0.94


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.2])
@pytest.mark.parametrize("seconds", [1, 20])
def test_a_against_a_is_seldom_called_a_difference(clock, noise, seconds):
    findings = [verdict(clock(seed, noise), 1.0, seconds).timing.finding for seed in range(20)]
    assert sum(finding in ("faster", "slower") for finding in findings) <= 2


def test_a_slowdown_of_five_percent_is_found_in_noise_as_large(clock):
    results = [verdict(clock(seed, noise=0.05), 1.05) for seed in range(20)]
    assert {(each.timing.finding, each.verdict) for each in results} == {("slower", "reject")}
    assert sum(each.timing.change.low < 0.05 < each.timing.change.high for each in results) >= 19


def test_neither_a_trend_nor_going_second_is_taken_for_a_difference(clock):
    virtual, calls = clock(), iter(range(10**6))

    def warming():
        call = next(calls)
        return virtual.spend(0.1 * 1.01**call * (0.9 if call % 2 else 1))

    assert abs(interleave(warming, warming, 10).change.value) < 1e-3


def test_a_comparison_keeps_to_its_time(clock):
    virtual = clock(noise=0.02)
    start = virtual.now
    verdict(virtual, 0.9, seconds=10)
    assert 9 < virtual.now - start < 10.6


def test_a_faster_variant_is_accepted_only_if_it_is_as_good(clock):
    assert verdict(clock(noise=0.02), 0.7, loss=0.01).verdict == "accept"
    lossy = verdict(clock(noise=0.02), 0.7, loss=0.5)
    assert (lossy.timing.finding, lossy.verdict) == ("faster", "reject")
    assert "0.5 dB lost" in lossy.reason
    assert verdict(clock(), 0.7, loss=1e-9, risk=Risk.SAME_BITS).verdict == "reject"


def test_what_noise_hides_is_inconclusive_and_what_is_equal_is_rejected(clock):
    assert verdict(clock(noise=0.2), 0.98, seconds=2).verdict == "inconclusive"
    assert verdict(clock(noise=0.005), 0.998).reason == "it gains under 2%"


@pytest.mark.parametrize("fault", ["no gate", "NaN"])
def test_speed_alone_is_never_accepted(clock, monkeypatch, fault):
    def judge(*_):
        if fault == "NaN":
            raise NumericalError("NaN in the logits")
        return []

    monkeypatch.setattr(Planted, "judge", judge)
    assert verdict(clock(), 0.5).verdict == {"no gate": "inconclusive", "NaN": "reject"}[fault]


def test_paired_runs_decide_only_what_their_interval_allows():
    a = np.array([30.0, 30.3, 29.8, 30.1])
    wobble = np.array([1, -1, 0.5, -0.5])

    def outcome(b):
        return gates.paired_runs("short runs", a, b, 0.05, "dB").outcome

    assert outcome(a + 0.01 * wobble) == "passed"
    assert outcome(a + 0.2 * wobble) == "undecided"
    assert outcome(a - 0.5 + 0.2 * wobble) == "failed"
    assert outcome([*a[:3], np.nan]) == "failed"
    assert "drift by ±0.208" in gates.paired_runs("", a, a, 0.05, "dB").detail


def test_nan_passes_no_gate():
    good, bad = {"x": np.ones(3), "y": np.ones(3)}, {"x": np.ones(3), "y": np.array([1, np.nan, 1])}
    assert (
        gates.close("", good, good, 0).outcome
        == gates.same_bits("", good, good).outcome
        == "passed"
    )
    for a, b in [(good, bad), (bad, good), (bad, bad)]:
        assert gates.close("", a, b, 1).outcome == gates.same_bits("", a, b).outcome == "failed"
    assert gates.at_most("", np.nan, 1, "").outcome == "failed"
