"""Faults are planted as a user would make them: in an edited copy of a shipped kernel."""

import importlib
import pkgutil
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

import fucina
from fucina.cli.targets import jobs
from fucina.device import Contract
from fucina.device.cpu import CpuDevice
from fucina.device.webgpu.gpu import FEATURES, WebGpu
from fucina.errors import CapacityError
from fucina.evidence import check
from fucina.evidence.check import Task, run_apart
from fucina.evidence.compile_only import CompileOnly
from fucina.evidence.variants import Choices, Edit
from fucina.evidence.workload import Case

PACKAGE = Path(fucina.__file__).parent
LLM = jobs()["llm"]


def planted(backend, case_name, kernel, old, new):
    """Return the first case whose name starts so, with one change in a kernel's source."""
    suffix = ".c" if backend == "cpu" else ".cu"
    source = (PACKAGE / "llm" / "kernels" / backend / f"{kernel}{suffix}").read_text()
    text, changes = re.subn(old, new, source, count=1)
    assert changes == 1
    case = next(case for case in LLM.cases(backend) if case.name.startswith(case_name))
    return Task(LLM, case, Choices(LLM.stages(backend), edits={kernel: Edit("mine", text)}))


def after_turns(statement):
    return planted("cpu", "turns", "turns", r"\}\s*$", f"barrier(worker); {statement} }}")


@pytest.mark.parametrize(
    ("statement", "detail"),
    [
        (
            "op->out[op->capacity * 24] = 0;",
            "stray write at byte 384 of the 384 bytes of turns.out",
        ),
        ("op->out[-1] = 0;", "stray write at byte -4"),
        ("op->out[*op->count * 24] = 0;", "past the count of its rows"),
        ("((int32_t *)op->positions)[0] = 1;", "stray write at byte 0"),
        ('op->out[5] = __builtin_nanf("");', "is nan"),
        ("op->out[5] += 1e-5f;", "1 of 24 elements"),
    ],
    ids=["overrun", "underrun", "spare-row", "input", "nan", "inexact"],
)
def test_planted_faults_are_caught(one_thread, statement, detail):
    result = after_turns(statement).run(one_thread)
    assert (result.outcome, result.kernels) == ("failed", ["turns"])
    assert detail in result.detail


def test_a_harmless_edit_passes(one_thread):
    assert after_turns("(void)op;").run(one_thread).outcome == "passed"


def test_an_unwritten_output_is_caught(one_thread):
    task = planted("cpu", "turns", "turns", r"\*op->count\)", "MAX(*op->count - 1, 1))")
    result = task.run(one_thread)
    assert result.outcome == "failed"
    assert "24 of 984 elements" in result.detail


def test_a_wrong_expert_is_caught(one_thread):
    task = planted("cpu", "experts", "route", r"\{expert, ", "{expert == 3 ? 4 : expert, ")
    result = task.run(one_thread)
    assert result.outcome == "failed"
    assert result.detail.startswith("experts:")


def test_an_edit_is_checked_on_cuda_too(simulated):
    result = planted("cuda", "turns", "turns", r"\}\s*$", "op.out[-1] = 0; }").run(simulated)
    assert "stray write at byte -4" in result.detail


def test_what_does_not_run_never_passes(one_thread):
    def refuse(harness):
        raise CapacityError("No memory.")

    broken = planted("cpu", "turns", "turns", "KERNEL", '#include "missing.h"\nKERNEL')
    idle, refused = (Task(LLM, Case("", run), Choices(())) for run in (lambda _: None, refuse))
    results = [task.run(one_thread) for task in (broken, idle, refused)]
    assert [result.outcome for result in results] == ["could not run"] * 3
    assert "missing.h" in results[0].detail


@dataclass
class Plan:
    tasks: list

    def __call__(self):
        return CpuDevice(threads=1), self.tasks


class Turns:
    """A case that pickles."""

    def __call__(self, harness):
        next(case for case in LLM.cases("cpu") if case.name.startswith("turns")).run(harness)


class Unopenable:
    def __call__(self):
        raise CapacityError("No memory.")


def test_a_plan_that_cannot_open_gives_every_case_its_reason():
    tasks = [Task(LLM, Case("", Turns()), Choices(()))] * 2
    results = run_apart(Unopenable(), tasks, processes=1)
    assert [(each.outcome, each.detail) for each in results] == [
        ("could not run", "No memory.")
    ] * 2


def test_a_crash_or_a_hang_fails_one_case_and_the_rest_go_on(monkeypatch):
    def apart(*statements):
        tasks = [Task(LLM, Case("", Turns()), after_turns(each).base) for each in statements]
        return run_apart(Plan(tasks), tasks, processes=1)

    crashed, sound = apart("*(volatile int *)0 = 1;", "(void)op;")
    assert (crashed.outcome, sound.outcome) == ("failed", "passed")
    assert "crashed" in crashed.detail
    monkeypatch.setattr(check, "CASE_SECONDS", 0.5)
    assert "did not end" in apart("for (volatile int on = 1; on;);")[0].detail


class Uncompiled(CompileOnly):
    def __init__(self):
        self._functions = {}

    def compile(self, kernels):
        self._functions |= {(kernel.source, kernel.text): None for kernel in kernels}


class UncompiledCpu(Uncompiled, CpuDevice):
    backend, threads = "cpu", 1

    def _blocks(self, launch):
        pass


class UncompiledWebGpu(Uncompiled, WebGpu):
    backend, api, most_threads = "webgpu", "Metal", 256
    features, lanes = frozenset(FEATURES), range(4, 129)

    def _blocks(self, launch):
        assert launch.grid.threads <= self.most_threads, launch.kernel.name


def contracts_in_the_package():
    names = set()
    for module in pkgutil.walk_packages([str(PACKAGE)], "fucina."):
        path = Path(module.module_finder.find_spec(module.name).origin)
        if "Contract" in (text := path.read_text()):
            values = vars(importlib.import_module(module.name)).values()
            names |= {value.name for value in values if isinstance(value, Contract)}
            names |= set(re.findall(r'Contract\(\s*"(\w+)"', text))
    return names


def test_every_kernel_and_variant_in_the_package_has_a_case():
    launched = set()
    for device, suffix in ((UncompiledCpu(), "c"), (Uncompiled(), "cu")):
        here = set()
        for job in jobs().values():
            stages, cases = job.stages(device.backend), list(job.cases(device.backend))
            results = [Task(job, case, Choices(stages)).run(device) for case in cases]
            assert [result for result in results if result.outcome != "compiled"] == []
            here.update(kernel for result in results for kernel in result.kernels)
            named = {pair for case in cases for pair in case.variants.items()}
            assert {(s.name, v.name) for s in stages for v in s.variants[1:]} <= named
        sources = "".join(path.read_text() for path in PACKAGE.rglob(f"*.{suffix}"))
        defined = re.findall(r"KERNEL void[^{;]*?\b([a-z]\w+)\(const Operands", sources)
        assert len(defined) > 20
        assert set(defined) - here == set()
        launched |= here
    for job in jobs().values():
        stages, cases = job.stages("webgpu"), list(job.cases("webgpu"))
        results = [Task(job, case, Choices(stages)).run(UncompiledWebGpu()) for case in cases]
        assert [result for result in results if result.outcome != "compiled"] == []
        launched.update(kernel for result in results for kernel in result.kernels)
        named = {pair for case in cases for pair in case.variants.items()}
        assert {(s.name, v.name) for s in stages for v in s.variants[1:]} <= named
    assert contracts_in_the_package() - launched == set()


@pytest.mark.slow
@pytest.mark.parametrize("job", jobs().values(), ids=lambda job: job.name)
def test_every_shipped_case_passes(device, job):
    base = Choices(job.stages(device.backend))
    results = [Task(job, case, base).run(device) for case in job.cases(device.backend)]
    assert [result for result in results if result.outcome != "passed"] == []
