"""NVRTC needs no GPU, so every kernel is compiled for every family of GPUs that is supported."""

from pathlib import Path

import pytest

from fucina.device import cache
from fucina.llm.kernels import cuda as cuda_kernels
from tests.llm.kernels.cuda_operations import operations, products_of_every_format, rarer_operations
from tests.llm.kernels.rig import Rig
from tests.simulator import SimulatedCuda

Nvrtc = pytest.importorskip("fucina.device.cuda.compiler").Nvrtc


def kernels_for(capability, makers=(operations, rarer_operations)):
    rig = Rig(SimulatedCuda(hopper=capability == (9, 0)))
    made = [op for make in makers for op in make(rig)]
    return [launch.kernel for op in made for launch in rig.backend.lower(op, rig.allocate)]


def test_the_operations_here_reach_every_kernel():
    sources = Path(cuda_kernels.__file__).parent.glob("*.cu")
    defined = sum(source.read_text().count("KERNEL void") for source in sources)
    assert len({kernel.name for kernel in kernels_for((8, 0))}) == defined


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (12, 0)], ids=str)
@pytest.mark.parametrize(
    "makers",
    [
        (operations, rarer_operations),
        pytest.param([products_of_every_format], marks=pytest.mark.slow),
    ],
    ids=["kernels", "formats"],
)
def test_every_kernel_compiles(capability, makers):
    compiler = Nvrtc(capability, hopper=capability >= (9, 0))
    for kernel in kernels_for(capability, makers):
        binary = cache.build(compiler, kernel.source, kernel.text).read_bytes()
        assert binary.startswith(b"\x7fELF")
        assert f".text.{kernel.name}\0".encode() in binary


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    kernel = kernels_for((8, 0))[0]
    text = cache.build(Nvrtc((99, 0), hopper=True), kernel.source, kernel.text).read_bytes()
    assert f".entry {kernel.name}".encode() in text
