import pytest

from tests.llm.kernels.rig import Rig

# In software, each WGSL kernel takes up to a second to compile. `test_webgpu.py` is the quick part.
WEBGPU = pytest.param("webgpu", marks=pytest.mark.slow)


@pytest.fixture(params=["cpu", "portable", "simulated", "cuda", WEBGPU])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def rig(device):
    return Rig(device)
