import pytest

from tests.llm.kernels.rig import Rig

# In software, a WGSL kernel is slow to compile. The quick tests are in `test_webgpu_*.py`.
WEBGPU = pytest.param("webgpu", marks=pytest.mark.slow)


@pytest.fixture(params=["cpu", "portable", "simulated", "cuda", WEBGPU])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def rig(device):
    return Rig(device)
