import time

import pytest

from fucina.device.cpu import CpuDevice
from tests.evidence.model import Clock


@pytest.fixture
def clock(monkeypatch):
    """Give a function that puts a new virtual clock in place of `perf_counter`."""

    def install(seed=0, noise=0.0):
        monkeypatch.setattr(time, "perf_counter", virtual := Clock(seed, noise))
        return virtual

    return install


@pytest.fixture
def one_thread():
    with CpuDevice(threads=1) as device:
        yield device
