import pytest

from fucina.evidence import limits
from fucina.evidence.check import Task
from fucina.evidence.variants import Choices
from tests.simulator import SimulatedCuda


def outcomes(device):
    tasks = [Task(limits.JOB, case, Choices(())) for case in limits.JOB.cases(device.backend)]
    return {(result.outcome, result.detail) for result in (task.run(device) for task in tasks)}


@pytest.mark.parametrize(
    "device", ["cpu", "avx2", "portable", "simulated", "cuda", "webgpu"], indirect=True
)
def test_the_measuring_kernels_do_all_the_work_that_they_are_credited_with(device):
    assert outcomes(device) == {("passed", "")}


def test_with_warpgroups_too():
    assert outcomes(SimulatedCuda(hopper=True)) == {("passed", "")}


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (12, 0)], ids=str)
def test_they_compile_for_each_family_of_gpus(capability):
    nvrtc = pytest.importorskip("fucina.device.cuda.compiler").Nvrtc
    from fucina.evidence.compile_only import CompileOnly

    device = CompileOnly()
    device.capability, device.hopper = capability, capability >= (9, 0)
    device.compiler = nvrtc(capability, device.hopper)
    assert outcomes(device) == {("compiled", "")}
