import json
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from fucina.errors import UnsupportedError
from fucina.evidence.audit import audit
from fucina.evidence.contention import Contention
from fucina.evidence.records import record_of
from fucina.evidence.report import render_report
from fucina.evidence.variants import Risk
from tests.evidence.model import LIMITS, Planted, PlantedRun, stage

STAGES = [
    stage("backward", "tile", "warp", "pixel"),
    stage("adam", "fused", "separate"),
    stage("sort", "device", "host"),
    stage("forward", "f32", "f16", risk=Risk.LOWER_PRECISION),
    stage("ssim", "exact", "sloppy", risk=Risk.LOWER_PRECISION),
]
SECONDS = {
    "backward": {"tile": 0.010, "warp": 0.030, "pixel": 0.300},
    "adam": {"fused": 0.002, "separate": 0.006},
    "sort": {"device": 0.003, "host": 0.003},
    "forward": {"f32": 0.012, "f16": 0.006},
    "ssim": {"exact": 0.010, "sloppy": 0.004},
    "project": {None: 0.020},
}


def planted(clock, **options):
    return Planted(clock, STAGES, SECONDS, {("ssim", "sloppy"): 0.5}, **options)


def tiers(result):
    return {f"{trial.stage}={trial.variant}": trial.tier for trial in result.trials}


@pytest.mark.parametrize("seed", range(5))
def test_from_the_slowest_variants_it_finds_the_fast_set(clock, seed):
    workload = planted(clock(seed, noise=0.03))
    result = audit(workload, workload.defaults.plainest(), LIMITS, budget=120)
    assert tiers(result) == {
        "backward=tile": "switch on now",
        "adam=fused": "switch on now",
        "forward=f16": "needs a full run",
        "backward=warp": "not worth it",
        "sort=device": "not worth it",
        "ssim=sloppy": "not worth it",
    }
    assert result.accepted == {"backward": "tile", "adam": "fused"}
    assert result.together.timing.change.value == pytest.approx(0.057 / 0.351 - 1, abs=0.01)
    assert result.profile.rows[0].name == "backward"
    assert result.seconds <= 120


def test_predictions_reasons_and_ceilings(clock):
    workload = planted(clock())
    result = audit(workload, workload.defaults, LIMITS, budget=60)
    trials = {trial.variant: trial for trial in result.trials}
    half = trials["f16"]
    assert (half.share, half.kernel_gain) == pytest.approx((12 / 57, 0.5))
    assert (half.predicted_gain, half.measured_gain) == pytest.approx((6 / 57, 6 / 57))
    assert "0.5 dB lost" in trials["sloppy"].reason
    assert trials["pixel"].reason == "it is slower"
    assert (result.accepted, result.together) == ({}, None)
    top = result.ceilings[0]
    assert (top.row, top.of_limit, top.gain) == (
        "project",
        pytest.approx(0.25),
        pytest.approx(15 / 57),
    )
    assert "forward" not in {ceiling.row for ceiling in result.ceilings}


def test_a_gain_that_another_kernel_pays_for_is_predicted_and_not_measured(clock):
    class Shifting(Planted):
        def start(self, choices):
            self.seconds["project"] = {None: 0.02 if choices["sort"] == "device" else 0.03}
            return super().start(choices)

    times = {"sort": {"device": 0.02, "host": 0.01}}
    workload = Shifting(clock(), [stage("sort", "device", "host")], times)
    (trial,) = audit(workload, workload.defaults, LIMITS, budget=20).trials
    assert (trial.predicted_gain, trial.measured_gain) == pytest.approx((0.25, 0))
    assert trial.tier == "not worth it"


def test_winners_whose_losses_add_up_are_not_switched_on(clock):
    stages = [stage(name, "slow", "fast", risk=Risk.REORDERED_SUMS) for name in "ab"]
    times = {name: {"slow": 0.02, "fast": 0.01} for name in "ab"}
    workload = Planted(clock(), stages, times, {(name, "fast"): 0.04 for name in "ab"})
    result = audit(workload, workload.defaults, LIMITS, budget=30)
    assert (result.together.verdict, result.accepted) == ("reject", {})


@pytest.mark.parametrize("budget", [5, 12, 20, 40])
def test_it_keeps_to_its_budget_and_says_what_it_left_out(clock, budget):
    workload = planted(clock(noise=0.03))
    result = audit(workload, workload.defaults.plainest(), LIMITS, budget)
    assert result.seconds <= budget
    assert len(result.trials) == 6
    assert (set(tiers(result).values()) == {"not measured"}) == (budget <= 12)


@pytest.mark.parametrize(
    ("shortest", "accepted"), [(1, {}), (0.05, {"backward": "tile", "adam": "fused"})]
)
def test_slow_rounds_are_shortened_to_fit_the_budget(clock, shortest, accepted):
    workload = planted(clock(noise=0.03))
    workload.shortest = shortest
    result = audit(workload, workload.defaults.plainest(), LIMITS, budget=10)
    assert (result.accepted, workload.length) == (accepted, 1)
    assert result.seconds <= 10


def test_a_gain_that_noise_may_hide_is_not_called_worthless(clock):
    times = {"sort": {"device": 0.095, "host": 0.1}}
    workload = Planted(clock(noise=0.3), [stage("sort", *times["sort"])], times)
    result = audit(workload, workload.defaults.plainest(), LIMITS, budget=8)
    assert result.trials[0].comparison.timing.finding == "unresolved"
    assert tiers(result) == {"sort=device": "not measured"}


def without_room(monkeypatch, stage_name, variant):
    def start(workload, choices):
        if choices[stage_name] == variant:
            raise UnsupportedError("No room in /home/someone/scenes/lego.")
        return PlantedRun(workload, choices)

    monkeypatch.setattr(Planted, "start", start)


def test_a_variant_that_cannot_run_does_not_stop_it(clock, monkeypatch):
    without_room(monkeypatch, "sort", "host")
    workload = planted(clock())
    last = audit(workload, workload.defaults, LIMITS, budget=60).trials[-1]
    assert (last.tier, last.reason) == ("not measured", "it could not run: No room in lego.")


def test_only_what_beat_the_default_replaces_it(clock, monkeypatch):
    without_room(monkeypatch, "backward", "tile")
    workload = planted(clock())
    result = audit(workload, workload.defaults.plainest(), LIMITS, budget=120)
    assert tiers(result)["backward=warp"] == "needs a full run"
    assert "backward" not in result.accepted


def test_a_stage_with_its_own_option_is_never_switched_on(clock):
    stages = [replace(stage("kv", "f16", "f32"), option="--kv")]
    workload = Planted(clock(), stages, {"kv": {"f16": 0.02, "f32": 0.01}})
    assert tiers(audit(workload, workload.defaults, LIMITS, 20)) == {"kv=f32": "needs a full run"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("budget", [1, 60])
def test_the_report_stands_alone_and_keeps_names_as_text(clock, budget):
    name = '</title><script>alert(1)</script><img src=x onerror="y">{{ 7*7 }} & 猫'
    workload = planted(clock(noise=0.03), name=name)
    start = workload.defaults.plainest()
    result = audit(workload, start, LIMITS, budget)
    busy = Contention(True, 1.0, None, [name])
    record = record_of("audit", workload, start, result, busy)
    page = Page(render_report(record))
    assert page.text.count(name) == 4
    assert "Contended" in page.text
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert page.tags.count("circle") == (12 if budget == 60 else 0)
    assert json.loads(record.to_json())["subject"]["name"] == name


def test_a_record_has_the_keys_of_version_1(clock):
    """They are fields of dataclasses, so renaming one would change the stored format."""
    workload = planted(clock())
    start = workload.defaults.plainest()
    result = audit(workload, start, LIMITS, budget=120)
    record = json.loads(record_of("audit", workload, start, result, Contention()).to_json())
    results = record["results"]
    made, together = results["profile"], results["together"]
    expected = {
        "format version kind scope machine variants subject results contention fucina date": record,
        "backend hardware driver compiler": record["machine"],
        "name weights digests settings": record["subject"],
        "contended other_cores other_gpu notes": record["contention"],
        "version commit sources": record["fucina"],
        "profile trials together accepted ceilings budget seconds": results,
        "stage variant summary tier reason baseline share kernel_gain predicted_gain comparison": (
            results["trials"][0]
        ),
        "row share bound of_limit gain": results["ceilings"][0],
        "round rounds seconds overhead limits rows": made,
        "value low high": made["overhead"],
        "bytes_per_second operations_per_second launch_seconds": made["limits"],
        "kind name shape calls seconds share hidden_seconds bytes operations of_memory "
        "of_arithmetic of_limit bound": made["rows"][0],
        "changes risk timing gates verdict reason": together,
        "finding change pairs seconds": together["timing"],
        "name outcome detail": together["gates"][0],
    }
    assert [" ".join(part) for part in expected.values()] == list(expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_default_wins_a_tie(clock, seed):
    times = {"blend": {"tile": 0.01, "kahan": 0.01, "pixel": 0.03}}
    workload = Planted(clock(seed, noise=0.03), [stage("blend", *times["blend"])], times)
    assert audit(workload, workload.defaults.plainest(), LIMITS, 20).accepted == {"blend": "tile"}
