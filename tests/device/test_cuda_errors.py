"""Each way of lacking a usable GPU gets one clear error. The driver is a stand-in here."""

import subprocess
import sys

import pytest

from fucina.device import open_device
from fucina.errors import CapacityError, DeviceError, InputError

cu = pytest.importorskip("cuda.bindings.driver")
OK = cu.CUresult.CUDA_SUCCESS


@pytest.fixture
def driver(monkeypatch):
    """Give a function that sets some answers of a driver which otherwise has a Turing GPU."""

    def answer(**answers):
        for name, result in answers.items():
            monkeypatch.setattr(cu, name, result if callable(result) else lambda *_, r=result: r)

    major = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    answer(
        cuDriverGetVersion=(OK, 13010),
        cuInit=(OK,),
        cuDeviceGetCount=(OK, 1),
        cuDeviceGet=(OK, 0),
        cuDeviceGetName=(OK, b"Tesla T4\0   "),
        cuDeviceGetAttribute=lambda attribute, _: (OK, 7 if attribute == major else 5),
    )
    return answer


def no_library():
    raise RuntimeError("Failed to dlopen libcuda.so.1")


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"cuDriverGetVersion": no_library}, "No NVIDIA driver was found"),
        ({"cuDriverGetVersion": (OK, 12040)}, "supports CUDA 12.4, and fucina needs CUDA 13.0"),
        ({"cuInit": (cu.CUresult.CUDA_ERROR_NO_DEVICE,)}, "sees no GPU"),
        ({"cuDeviceGetCount": (OK, 0)}, "sees no GPU"),
        ({"cuInit": (cu.CUresult.CUDA_ERROR_UNKNOWN,)}, r"did not start \(CUDA_ERROR_UNKNOWN\)"),
        ({}, "Tesla T4 has compute capability 7.5, and fucina needs 8.0"),
    ],
)
def test_an_unusable_driver_or_gpu(driver, answers, message):
    driver(**answers)
    with pytest.raises(DeviceError, match=f"{message}.*--device cpu"):
        open_device("cuda")


def test_a_gpu_that_others_have_filled(driver):
    full = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
    driver(cuDeviceGetAttribute=(OK, 8), cuDevicePrimaryCtxRetain=full)
    with pytest.raises(CapacityError, match="out of memory"):
        open_device("cuda")


def test_a_missing_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "fucina.device.cuda.backend", raising=False)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(DeviceError, match=r"pip install .*cuda-bindings"):
        open_device("cuda")


def test_a_missing_compiler_library(monkeypatch):
    from fucina.device.cuda import compiler

    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", no_library)
    with pytest.raises(DeviceError, match=r"NVRTC, was not found.*nvidia-cuda-nvrtc"):
        compiler.Nvrtc((8, 0), hopper=False)


@pytest.mark.parametrize("cap", ["lots", "-1", "4096"])
def test_a_bad_cap_on_shared_memory(monkeypatch, cap):
    monkeypatch.setenv("FUCINA_CUDA_SHARED_BYTES", cap)
    with pytest.raises(InputError, match=f"must be 101376 or more, not '{cap}'"):
        open_device("cuda")


def test_looking_for_a_gpu_loads_none_of_nvidias_libraries():
    code = "import sys, fucina.device.cuda as c; c.nvidia_gpu_present(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fucina.device.cuda" in modules
    assert "cuda.bindings" not in modules
