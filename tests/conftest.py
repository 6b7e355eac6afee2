import os
import random
import secrets
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from fucina.device import open_device
from fucina.device.cpu import CCompiler, CpuDevice
from fucina.errors import DeviceError
from tests.tools import missing

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
SLOW_TEST_SECONDS = 3600


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, and every child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(SLOW_TEST_SECONDS))


@pytest.fixture(scope="session", autouse=True)
def fucina_home():
    """Keep the tests' caches apart from the user's. Compiled kernels last from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        home = Path(os.environ.get("FUCINA_TEST_HOME", ROOT / "build" / "test-home"))
        patch.setenv("FUCINA_HOME", str(home))
        yield home


@pytest.fixture(autouse=True)
def _seeded_sampling(monkeypatch):
    """A reply or a session that is given no seed draws the same one in every run of a test."""
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)


@pytest.fixture(scope="session")
def test_data():
    folder = Path(os.environ.get("FUCINA_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no test data at {folder}; set FUCINA_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def cpu():
    with CpuDevice(threads=3) as device:
        yield device


@pytest.fixture(scope="session")
def avx2(cpu):
    if cpu.compiler.instruction_set != "AVX-512":
        pytest.skip("`cpu` is no wider than AVX2 here")
    with CpuDevice(threads=2, compiler=CCompiler(avx512=False)) as device:
        yield device


@pytest.fixture(scope="session")
def portable():
    with CpuDevice(threads=2, compiler=CCompiler(portable=True)) as device:
        yield device


@pytest.fixture(scope="session")
def cuda():
    try:
        device = open_device("cuda")
    except DeviceError as error:
        pytest.skip(str(error))
    with device:
        yield device


@pytest.fixture(scope="session")
def webgpu():
    """The strongest adapter. Without a GPU that is Mesa's lavapipe: Vulkan on the CPU."""
    try:
        device = open_device("webgpu")
    except DeviceError as error:
        missing(str(error))
    with device:
        yield device


@pytest.fixture(scope="session")
def simulated():
    """CUDA kernels on the CPU: a check of their logic, and no evidence about a GPU."""
    from tests.simulator import SimulatedCuda

    with SimulatedCuda() as device:
        yield device


@pytest.fixture(params=["cpu", "portable", "simulated", "cuda"])
def device(request):
    """Each backend in turn; `-k cuda` picks the real GPU."""
    return request.getfixturevalue(request.param)
