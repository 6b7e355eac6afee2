import logging

import pytest

from fucina.device import cuda, open_device
from fucina.errors import DeviceError, InputError


def test_auto_says_what_it_chose_and_why_not_the_gpu(monkeypatch, caplog):
    def refuse():
        raise DeviceError("Install the extra.")

    monkeypatch.setattr(cuda, "nvidia_gpu_present", lambda: True)
    monkeypatch.setattr(cuda, "open_cuda", refuse)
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
    with pytest.raises(DeviceError, match="no metal backend"):
        open_device("metal")
