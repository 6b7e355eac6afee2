import logging
import os
import subprocess
import sys

import pytest

from fucina.device import cuda, open_device, webgpu
from fucina.errors import CapacityError, DeviceError, InputError


@pytest.mark.parametrize("error", [DeviceError("Install the extra."), CapacityError("It is full.")])
def test_auto_says_what_it_chose_and_why_not_the_gpu(monkeypatch, caplog, error):
    def refuse():
        raise error

    monkeypatch.setattr(cuda, "nvidia_gpu_present", lambda: True)
    monkeypatch.setattr(cuda, "open_cuda", refuse)
    monkeypatch.setattr(webgpu, "any_gpu_present", lambda: False)
    with caplog.at_level(logging.INFO, "fucina"), open_device("auto", 1) as device:
        assert caplog.messages == [
            f"This machine has an NVIDIA GPU that fucina cannot use. {error}",
            f"Device: cpu ({device.name})",
        ]
    with pytest.raises(type(error), match=str(error)):
        open_device("cuda")


@pytest.mark.parametrize(("capability", "words"), [((9, 0), "tested"), ((8, 9), "never on sm_89")])
def test_a_gpu_says_whether_its_kind_has_run(simulated, monkeypatch, capability, words):
    monkeypatch.setattr(simulated, "capability", capability)
    assert words in simulated.standing


def test_other_devices_are_refused_by_name():
    with pytest.raises(InputError, match=r"no device named 'tpu'\. Choose auto, cpu, cuda"):
        open_device("tpu")


@pytest.fixture
def only_webgpu(request, monkeypatch):
    """The tests' adapter, as a machine's one GPU."""
    device = request.getfixturevalue("webgpu")
    monkeypatch.setenv("FUCINA_WEBGPU_ADAPTER", device.name)
    monkeypatch.setattr(cuda, "nvidia_gpu_present", lambda: False)
    monkeypatch.setattr(webgpu, "any_gpu_present", lambda: True)
    return device


@pytest.mark.parametrize(
    ("kind", "name", "named", "chosen"),
    [
        ("DiscreteGPU", "AMD Radeon RX 7600", "", "webgpu"),
        ("IntegratedGPU", "Apple M2", "", "webgpu"),
        ("IntegratedGPU", "Intel(R) UHD Graphics 620", "", "cpu"),
        ("IntegratedGPU", "AMD Radeon 8060S", "radeon", "webgpu"),
        ("CPU", "llvmpipe", "", "cpu"),
        ("CPU", "llvmpipe", "llvmpipe", "cpu"),
    ],
)
def test_auto_takes_a_strong_or_named_gpu_and_never_software(
    only_webgpu, monkeypatch, caplog, kind, name, named, chosen
):
    from fucina.device.webgpu import adapter

    real = adapter.choose_adapter(only_webgpu.name)
    monkeypatch.setattr(adapter, "_adapters", lambda: [real])
    monkeypatch.setitem(real.info, "adapter_type", kind)
    monkeypatch.setitem(real.info, "device", name)
    monkeypatch.setenv("FUCINA_WEBGPU_ADAPTER", named)
    with caplog.at_level(logging.INFO, "fucina"), open_device("auto", 1) as device:
        assert device.backend == chosen
        assert ("`--device webgpu` takes it" in caplog.text) == (chosen == "cpu")
        assert ("`fucina check --device webgpu`" in caplog.text) == (chosen == "webgpu")


def test_an_adapter_that_is_not_there_is_refused_with_those_that_are(only_webgpu, monkeypatch):
    if only_webgpu.api != "Metal":
        with pytest.raises(DeviceError, match=r"no Metal adapter .*only .* through Vulkan"):
            open_device("metal")
    monkeypatch.setenv("FUCINA_WEBGPU_ADAPTER", "Voodoo")
    with pytest.raises(DeviceError, match="no WebGPU adapter with 'Voodoo'"):
        open_device("webgpu")


def test_another_version_of_wgpu_is_refused_and_passed_over(only_webgpu, monkeypatch):
    monkeypatch.setattr("wgpu.__version__", "0.29.0")
    with pytest.raises(DeviceError, match=r"needs wgpu 0\.33, and found 0\.29\.0"):
        open_device("webgpu")
    with open_device("auto", 1) as device:
        assert device.backend == "cpu"


@pytest.mark.parametrize("library", ["absent.so", __file__], ids=["absent", "damaged"])
def test_a_library_that_does_not_load_is_a_devices_error(only_webgpu, library):
    code = "from fucina.device import open_device; open_device('webgpu')"
    environment = os.environ | {"WGPU_LIB_PATH": library, "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert b"DeviceError: wgpu could not load its library" in run.stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(DeviceError, match=r"pip install .*wgpu"):
        open_device("webgpu")
