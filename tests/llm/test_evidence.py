"""A language model as a workload: its own checks, the costs of its launches, and its gates."""

from dataclasses import replace
from pathlib import Path

import pytest

import fucina
from fucina.device.cpu import CpuDevice
from fucina.evidence.check import Task
from fucina.evidence.limits import Limits
from fucina.evidence.profile import profile
from fucina.evidence.variants import Choices, Edit, Risk
from fucina.llm.evidence import interpreter
from fucina.llm.evidence.agreement import against_float64, divergences
from fucina.llm.evidence.cases import JOB
from fucina.llm.evidence.workload import Round, open_model
from fucina.llm.gguf import read_gguf
from tests.llm.checkpoints import KINDS, tiny_checkpoint

ATTEND = Path(fucina.__file__).parent / "llm" / "kernels" / "cpu" / "attend.c"
DEFAULTS = Choices(JOB.stages("cpu"))


def compiled(folder, kind, quant):
    tiny_checkpoint(kind, folder)
    return str(fucina.compile(folder, folder / "tiny.gguf", quant=quant))


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    path = compiled(tmp_path_factory.mktemp("tiny"), "llama", "Q8_0")
    with CpuDevice(threads=1) as device:
        yield open_model(path, None, device, Round(prompt=40, decode=3, depth=32, batch=2))


def own_checks(workload, choices):
    return [Task(JOB, case, choices).run(workload.device) for case in workload.cases()]


def with_attention(old, new):
    text = ATTEND.read_text()
    assert old in text
    return replace(DEFAULTS, edits={"attend": Edit("mine.c", text.replace(old, new))})


def test_a_models_own_shapes_and_logits_are_checked(workload):
    results = own_checks(workload, DEFAULTS)
    assert {result.outcome for result in results} == {"passed"}
    assert "product (Q8_0 64×160, accumulate)" in [result.case for result in results]
    assert [result.scope for result in results][-2:] == ["kernel", "whole model"]
    assert set(results[-1].kernels) == {kernel for each in results[:-1] for kernel in each.kernels}


def test_wrong_attention_fails_its_case_the_logits_and_the_gate(workload):
    wrong = with_attention("SCALE", "(SCALE / 2)")
    failed = [
        each.case.split()[0] for each in own_checks(workload, wrong) if each.outcome != "passed"
    ]
    assert failed == ["attention", "logits,"]
    (gate,) = workload.judge(DEFAULTS, wrong, Risk.LOWER_PRECISION, 1)
    assert gate.outcome == "failed"


@pytest.mark.parametrize("flag", ["launch=single", "fusion=off", "kv=f32", "attention_tile=64"])
def test_a_variant_passes_the_gate_of_its_risk(workload, flag):
    b = DEFAULTS.with_flags([flag], "cpu")
    assert workload.judge(DEFAULTS, b, b.risk_against(DEFAULTS), 1)[0].outcome == "passed"
    if flag in ("kv=f32", "attention_tile=64"):
        assert workload.judge(DEFAULTS, b, Risk.SAME_BITS, 1)[0].outcome == "failed"


@pytest.mark.parametrize(("tied", "agrees"), [(True, True), (False, False)])
def test_the_other_expert_is_right_only_at_a_tie(tmp_path, monkeypatch, tied, agrees):
    file, tokens = read_gguf(Path(compiled(tmp_path, "mixtral", "F32"))), list(range(120))
    with monkeypatch.context() as patch:
        if not tied:
            patch.setattr(interpreter, "TIED", 100)
        interpreter.interpret(file, tokens, met := interpreter.Routing())
        scored = [tie for tie in met.gaps if tie.position >= 40]
        swapped = frozenset([(min if tied else max)(scored, key=met.gaps.get)])
        logits = interpreter.interpret(file, tokens, interpreter.Routing(swapped))[40:]
    assert divergences(interpreter.interpret(file, tokens)[40:], logits).mean() > 1e-5
    kl, ties = against_float64(file, tokens, logits, limit=1e-9)
    assert ((kl, ties) == (0, 1)) if agrees else kl > 1e-5


def test_a_profile_counts_what_the_model_must_do(workload):
    limits = Limits(1e10, {"f32": 1e11}, 1e-7)
    result, _ = profile(workload, DEFAULTS, limits, seconds=0.01)
    rows = {row.label: row for row in result.rows}
    assert sum(row.share for row in result.rows) == pytest.approx(1)
    assert {"host", "idle", "upload", "download"} <= set(rows)
    down = rows["product decode Q8_0 64×160"]  # Two layers, three steps and two sequences.
    assert (down.calls, down.operations) == (6, 6 * 2 * 2 * 64 * 160)
    assert down.bytes == 6 * (64 * 160 * 34 / 32 + 2 * 4 * (160 + 64))
    # The first 32 tokens of each prompt stay cached, and now and then one more by chance.
    prompt = rows["product prompt Q8_0 64×160"]
    assert prompt.operations == pytest.approx(2 * 80 * 2 * 64 * 160, rel=0.02)
    assert rows["attend decode"].operations == 2 * 2 * 4 * (73 + 74 + 75) * 64

    unfused, _ = profile(workload, DEFAULTS.but({"fusion": "off"}), limits, seconds=0.01)
    assert "blend" in {row.name for row in unfused.rows}
    work = [sum(row.operations for row in each.rows) for each in (result, unfused)]
    assert work[0] == pytest.approx(work[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
def test_every_family_is_checked_and_profiled(tmp_path, device, kind):
    workload = open_model(compiled(tmp_path, kind, "F16"), None, device, Round(9, 2))
    choices = Choices(JOB.stages(device.backend))
    assert [each for each in own_checks(workload, choices) if each.outcome != "passed"] == []
    result, _ = profile(workload, choices, Limits(1e10, {"f32": 1e11}, 1e-7), seconds=0.01)
    assert sum(row.share for row in result.rows) == pytest.approx(1)
