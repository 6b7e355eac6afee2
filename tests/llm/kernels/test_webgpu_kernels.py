"""The WGSL kernels in the shared harness, whole and in windows."""

from dataclasses import replace
from pathlib import Path

import pytest

from fucina.evidence.harness import Harness
from fucina.evidence.variants import Choices
from fucina.llm.compiler.graph import Heads
from fucina.llm.evidence.cases import JOB
from fucina.llm.evidence.operations import check_operation
from fucina.llm.evidence.patterns import ANY, BATCH, affine, kv, norm, weights
from fucina.llm.formats import F16, F32, Q4_0, Q6_K, Q8_0
from fucina.llm.kernels import operations as ops
from fucina.llm.kernels import webgpu as package
from tests.llm.kernels.rig import Rig
from tests.llm.kernels.test_sampling import sample

CASES = list(JOB.cases("webgpu"))
ONE, MANY = [(40, 1)], [(0, 9), (30, 3)]


def is_quick(case):
    """Of all kernels, those with several F32 matrices take longest to compile."""
    return case.name.count("F32") < 3 and set(case.variants.values()) <= {"q8_0", "converted"}


def run_cases(device, cases):
    launched = set()
    for case in cases:
        harness = Harness(device, Choices(JOB.stages("webgpu"), case.variants))
        case.run(harness)
        launched |= harness.launched
    return launched


def test_every_kernel_passes_its_cases(webgpu):
    sources = Path(package.__file__).parent.glob("*.wgsl")
    kernels = {path.stem for path in sources if f"fn {path.stem}()" in path.read_text()}
    assert run_cases(webgpu, filter(is_quick, CASES)) == kernels


@pytest.mark.slow
@pytest.mark.parametrize("case", [c for c in CASES if not is_quick(c)], ids=lambda c: c.name)
def test_the_other_cases_pass(webgpu, case):
    assert run_cases(webgpu, [case])


def launches_of(device, pattern, chunks):
    rig = Rig(device)
    rig.backend.lowered = []
    check_operation(rig, pattern, chunks)
    return [launch.kernel.name for _, launches in rig.backend.lowered for launch in launches]


_WIDE = affine(Q4_0, 590, 1024, biased=True)
_QKV = affine(Q4_0, 512, 1024), affine(Q4_0, 128, 1024), affine(Q8_0, 128, 1024, biased=True)
_NETWORKS = weights(Q8_0, 96, 160, 7), weights(Q8_0, 96, 160, 7), weights(Q8_0, 160, 96, 7)
GATED = ops.Product(ANY, ANY, _WIDE, ANY, None, _WIDE, "silu")
PROJECTION = ops.ProjectQkv(BATCH, ANY, norm(1024), *_QKV, ANY, kv(Heads(8, 2, 64), "u1"), ANY)
LOOKUP = ops.Lookup(BATCH, weights(Q8_0, 590, 96), 1.0, weights(F32, 41, 96), ANY)
EXPERTS = ops.MixExperts(ANY, ANY, norm(160), weights(F16, 7, 160), *_NETWORKS, 1, "silu", 4.0)


@pytest.mark.parametrize(
    ("pattern", "chunks", "kilobytes", "kernel", "launches"),
    [
        (GATED, MANY, 270, "matmul", 2),
        (PROJECTION, ONE, 110, "matvec", 6),
        (LOOKUP, MANY, 25, "lookup", 3),
        (EXPERTS, ONE, 50, "matvec", 1 + 2 * 3),
        (EXPERTS, ONE, 11, "matvec", 1 + 2 * 7 * 2),
        (EXPERTS, MANY, 50, "matmul", 1 + 2 * 3),
        (ops.Randomise(ANY, ANY, 0, ANY), ONE, 10, "randomise", 3),
    ],
    ids=["gated", "projection", "lookup", "experts", "parts-of-experts", "listed", "randomise"],
)
def test_what_passes_the_binding_limit_is_launched_in_windows(
    webgpu, monkeypatch, pattern, chunks, kilobytes, kernel, launches
):
    monkeypatch.setattr(webgpu, "largest_operand", 1000 * kilobytes)
    assert launches_of(webgpu, pattern, chunks).count(kernel) == launches


@pytest.mark.parametrize(("chunks", "lengthy"), [(ONE, False), (MANY, True)])
def test_only_a_prompts_products_are_lengthy(webgpu, chunks, lengthy):
    rig = Rig(webgpu)
    rig.backend.lowered = []
    check_operation(rig, ops.Product(ANY, ANY, affine(F16, 32, 32), ANY), chunks)
    ((_, (launch,)),) = rig.backend.lowered
    assert launch.kernel.constants["LENGTHY"] == lengthy


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [ONE, MANY], ids=["one", "many"])
def test_a_head_past_128_mib(webgpu, chunks):
    table = weights(Q6_K, 41_000, 4096)
    head = ops.Product(ANY, ANY, ops.Affine(table), ANY, norm(4096), rows=ANY)
    for pattern in head, replace(LOOKUP, table=table, position_table=None):
        names = launches_of(webgpu, pattern, chunks)
        assert names.count(names[-1]) == (2 if webgpu.largest_operand < 2**27 else 1)


@pytest.mark.slow
def test_the_longest_search_of_a_large_vocabulary(webgpu):
    """A software adapter ends an invocation's loops after 65,535 turns."""
    rig = Rig(webgpu)
    sample(rig, rig.normal(2, 262144), [(7, 1.3, 2.0)], top_k=5000, top_p=0.9)
