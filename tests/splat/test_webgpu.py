"""What splats need of WebGPU beyond the shared cases: lesser adapters, and the evidence tools."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fucina.device import open_device
from fucina.errors import UnsupportedError
from fucina.evidence import limits
from fucina.evidence.gates import overall
from fucina.evidence.harness import CheckError, Harness
from fucina.evidence.profile import profile
from fucina.evidence.variants import Choices, Edit
from fucina.splat import kernels
from fucina.splat.evidence import JOB, open_workload, raster_cases, step_cases
from fucina.splat.training.checkpoint import Source, save_checkpoint
from fucina.splat.training.recipe import Settings
from fucina.splat.training.trainer import Snapshot, Trainer

DEFAULTS = Choices(JOB.stages("webgpu"))
SOURCES = Path(kernels.__file__).parent / "webgpu"


@pytest.fixture
def bare(webgpu, monkeypatch):
    monkeypatch.setenv("FUCINA_WEBGPU_WITHOUT", "subgroups,f16,float-atomics")
    with open_device("webgpu") as device:
        yield device


def test_the_defaults_need_no_feature(bare):
    step_cases.whole_step(Harness(bare))


@pytest.mark.parametrize(
    ("stage", "name", "feature"), [("forward", "f16", "f16"), ("pairs", "subgroup", "subgroups")]
)
def test_a_variant_that_needs_one_is_refused_by_name(bare, stage, name, feature):
    with pytest.raises(UnsupportedError, match=f"needs {feature}, which"):
        raster_cases.faint_light(Harness(bare, DEFAULTS.but({stage: name})))


def test_halves_that_are_flushed_to_zero_fail_the_check_of_faint_light(webgpu):
    text, weight = (SOURCES / "blend_forward.wgsl").read_text(), "hit_pixels(f).weight"
    assert weight in text
    text = text.replace(weight, f"flushed({weight})")
    text += "fn flushed(v: vec2f) -> vec2f { return v * step(vec2f(6.1e-5), v); }"
    choices = replace(DEFAULTS, edits={"blend_forward": Edit("flushing.wgsl", text)})
    with pytest.raises(CheckError, match=r"blend_forward\.image"):
        raster_cases.faint_light(Harness(webgpu, choices.but({"forward": "f16"})))


@pytest.fixture(scope="module")
def checkpoint(cpu, scene, tmp_path_factory):
    """Three steps from the end of a run, so that a round is short."""
    views, path = scene.views("train"), tmp_path_factory.mktemp("run") / "checkpoint.npz"
    trainer = Trainer(cpu, views, Snapshot.at_start(views, scene.points, Settings(78, 400)))
    trainer.advance(76)
    save_checkpoint(path, trainer.snapshot(), Source())
    return path


def test_a_profile_accounts_for_a_round_and_a_variant_passes_its_gates(
    webgpu, small_scene, checkpoint, monkeypatch
):
    monkeypatch.setitem(limits._BYTES, "cpu", 1 << 20)
    workload = open_workload(small_scene, webgpu, checkpoint)
    made, _ = profile(workload, DEFAULTS, limits.measure_limits(webgpu), seconds=0)
    rows = {row.label: row for row in made.rows}
    assert rows["blend_backward"].calls == workload.steps
    assert rows["scatter_digits of splats"].calls == 4 * workload.steps
    assert all(row.seconds > 0 for row in made.rows if row.kind == "kernel")
    assert sum(row.share for row in made.rows) == pytest.approx(1, abs=0.01)

    other = DEFAULTS.but({"pairs": "atomic", "launch": "single"})
    assert overall(workload.judge(DEFAULTS, other, other.risk_against(DEFAULTS), 600)) == "passed"


def fucina(*arguments, **environment):
    command = [sys.executable, "-m", "fucina", *map(str, arguments), "--device", "webgpu", "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return json.loads(subprocess.check_output(command, env=environment, timeout=3600))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 16])
def test_the_whole_check_passes_with_other_subgroups(webgpu, lanes):
    if "llvmpipe" not in webgpu.name:
        pytest.skip("only lavapipe's subgroups can be resized")
    record = fucina("check", "--job", "splat", LP_NATIVE_VECTOR_WIDTH=str(32 * lanes))
    assert f"{32 * lanes} bits" in record["machine"]["hardware"]
    assert {result["outcome"] for result in record["results"]} == {"passed"}


@pytest.mark.slow
def test_ab_and_audit_run(webgpu, small_scene, checkpoint):
    start = (small_scene, "--from", checkpoint)
    compared = fucina("ab", *start, "--variant", "backward=kahan", "--seconds", 1)["results"]
    assert {gate["outcome"] for gate in compared["gates"]} == {"passed"}
    assert compared["timing"]["pairs"] >= 6
    audited = fucina("audit", *start, "--budget", 60)
    assert audited["machine"]["hardware"] == webgpu.name
    assert audited["results"]["trials"]
