import logging
import sys

import pytest

from fucina.device import cuda, open_device, webgpu
from fucina.errors import DeviceError, InputError


def test_auto_says_what_it_chose_and_why_not_the_gpu(monkeypatch, caplog):
    def refuse():
        raise DeviceError("Install the extra.")

    monkeypatch.setattr(cuda, "nvidia_gpu_present", lambda: True)
    monkeypatch.setattr(cuda, "open_cuda", refuse)
    monkeypatch.setattr(webgpu, "any_gpu_present", lambda: False)
    with caplog.at_level(logging.INFO, "fucina"), open_device("auto", 1) as device:
        assert caplog.messages == [
            "This machine has an NVIDIA GPU that fucina cannot use. Install the extra.",
            f"Device: cpu ({device.name})",
        ]
    with pytest.raises(DeviceError, match="Install the extra"):
        open_device("cuda")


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


@pytest.mark.parametrize(("software", "chosen"), [(True, "cpu"), (False, "webgpu")])
def test_auto_takes_an_adapter_unless_it_is_software(only_webgpu, monkeypatch, software, chosen):
    monkeypatch.setattr("fucina.device.webgpu.adapter.is_software", lambda adapter: software)
    monkeypatch.delenv("FUCINA_WEBGPU_ADAPTER")
    with open_device("auto", 1) as device:
        assert device.backend == chosen


def test_an_adapter_that_is_not_there_is_refused_with_those_that_are(only_webgpu, monkeypatch):
    if only_webgpu.api != "Metal":
        with pytest.raises(DeviceError, match=r"no Metal adapter .*only .* through Vulkan"):
            open_device("metal")
    monkeypatch.setenv("FUCINA_WEBGPU_ADAPTER", "Voodoo")
    with pytest.raises(DeviceError, match="no WebGPU adapter with 'Voodoo'"):
        open_device("webgpu")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fucina.device.webgpu.adapter", None)
    with pytest.raises(DeviceError, match=r"pip install 'fucina\[webgpu\]'"):
        open_device("webgpu")
