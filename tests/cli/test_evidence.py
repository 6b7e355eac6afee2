import hashlib
import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

import fucina
from fucina.cli import targets
from fucina.evidence import audit, check, contention, limits
from fucina.evidence.contention import Contention

CPU = ("--device", "cpu", "--threads", 1)
SHORT = ("--prompt", 8, "--decode", 2, *CPU)
TURNS = Path(fucina.__file__).parent / "llm" / "kernels" / "cpu" / "turns.c"


@pytest.fixture(autouse=True)
def quick(home, monkeypatch):
    """Read little memory for its limit, and check in this process, without the shipped cases."""
    jobs = targets.jobs()
    jobs |= {name: replace(jobs[name], cases=lambda backend: ()) for name in ("llm", "splat")}
    monkeypatch.setattr(targets, "jobs", lambda: jobs)
    monkeypatch.setitem(limits._BYTES, "cpu", 1 << 22)

    def run_here(plan, _):
        device, tasks = plan()
        with device:
            return [task.run(device) for task in tasks]

    monkeypatch.setattr(check, "run_apart", run_here)


def edited(folder, old, new):
    (path := folder / "my turns.c").write_text(TURNS.read_text().replace(old, new))
    return f"turns={path}"


def test_check_records_what_ran_where(command, artifact, tmp_path):
    status, out, _ = command("check", artifact, "--record", path := tmp_path / "a/r.json", *CPU)
    record = json.loads(path.read_text())
    assert (status, record["kind"], record["scope"]) == (0, "check", "whole model")
    digest = f"sha256:{hashlib.sha256(artifact.read_bytes()).hexdigest()}"
    assert record["subject"]["digests"] == {"artifact": digest}
    assert (record["machine"]["backend"], record["variants"]["llm"]["kv"]) == ("cpu", "f16")
    assert str(artifact.parent) not in path.read_text()
    assert "mean KL" in out


@pytest.mark.parametrize(("new", "said"), [("cosh(", "Failed"), ("cos((", "Could not run")])
def test_check_fails_unless_all_passed(command, artifact, tmp_path, new, said):
    status, out, _ = command("check", artifact, "--variant", edited(tmp_path, "cos(", new), *CPU)
    assert status == 1
    assert f"{said}: llm: its own turns" in out


def test_profile_with_a_trace(command, artifact, tmp_path):
    trace = tmp_path / "trace.json"
    _, out, _ = command("profile", artifact, "--seconds", 0.1, "--trace", trace, *SHORT)
    assert "bound by" in out
    assert "Tracing changes that time by" in out
    assert "attend" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


def test_ab_checks_an_edited_kernel_before_it_times_it(command, artifact, tmp_path):
    def results(new):
        flag = edited(tmp_path, "cos(", new)
        out = command("ab", artifact, "--variant", flag, "--seconds", 0.1, "--json", *SHORT)[1]
        return json.loads(out)["results"]

    wrong, right = results("cosh("), results("+cos(")
    assert (wrong["verdict"], wrong["timing"]) == ("reject", None)
    assert [gate["outcome"] for gate in right["gates"]] == ["passed", "passed"]
    assert right["timing"]["pairs"] >= 6


def test_applied_choices_hold_for_later_runs_until_they_are_reset(
    command, artifact, tmp_path, monkeypatch
):
    real = audit.audit
    monkeypatch.setattr(audit, "audit", lambda *a: replace(real(*a), accepted={"launch": "single"}))

    def launch():
        with fucina.load(artifact, "cpu", threads=1) as model, model._runtime.turn() as loaded:
            return type(loaded.engine.last_program).__name__

    report = tmp_path / "audit.html"
    assert command("audit", artifact, "--budget", 0.001, "--report", report, *SHORT)[0] == 0
    assert "tiny.gguf" in report.read_text()
    for contended, told in (True, "Nothing is stored"), (False, "use launch=single"):
        assert launch() == "CpuProgram"
        monkeypatch.setattr(contention, "watch", lambda _, c=contended: nullcontext(Contention(c)))
        assert told in command("audit", artifact, "--budget", 0.001, "--apply", *SHORT)[2]
    assert launch() == "_OneByOne"
    listed = json.loads(command("check", "--list", "--json", *CPU)[1])["variants"]
    assert [each["variant"] for each in listed if each["state"] == "stored"] == ["launch=single"]
    bench = "bench", artifact, "--prompt", 2, "--decode", 0, "--json", *CPU
    overridden = json.loads(command(*bench, "--variant", "launch=replay")[1])
    assert overridden["variants"]["llm"]["launch"] == "replay"
    assert "Dropped" in command("audit", "--reset", *CPU)[2]
    assert launch() == "CpuProgram"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("profile",), "Give a model, a scene's folder or --shape"),
        (("profile", "MODEL", "--shape", "8b"), "only one of them"),
        (("profile", "MODEL", "--from", "x"), "--from does not apply"),
        (("profile", "MODEL", "--prompt", 10**6), "more than this model's"),
        (("profile", "MODEL", "--trace", "."), "cannot be written as a file"),
        (("profile", "MODEL", "--variant", f"trns={TURNS}", "--seconds", 0.01), "no such kernel"),
        (("ab", "MODEL", "--variant", "adam=fused"), "the stages are launch, fusion"),
        (("check", "--record", "MODEL"), "is no record or report"),
        (("audit", "--reset", "--apply"), "or --reset alone"),
        (("audit", "MODEL", "--record", "x", "--report", "x"), "two outputs"),
        (("check", "--job", "vision"), "no job named 'vision'"),
        (("check", "--variant", "fusion=off"), "Every variant is checked"),
        (("check", "--variant", f"trns={TURNS}"), "no such kernel"),
        (("check", "--compile-only"), "is for CUDA"),
        (("bench", "MODEL", "--variant", "kv=f32"), "--kv f32"),
        (("run", "MODEL", "Hi", "--variant", f"trns={TURNS}"), "no such kernel"),
        (("chat", "MODEL", "--variant", "adam=fused"), "the stages are launch, fusion"),
    ],
)
def test_a_users_error_is_one_message(command, artifact, arguments, message):
    error, out, _ = command(*(artifact if word == "MODEL" else word for word in arguments), *CPU)
    assert message in error
    assert out == ""
