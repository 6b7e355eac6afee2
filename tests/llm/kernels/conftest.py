import pytest

from tests.llm.kernels.rig import Rig


@pytest.fixture
def rig(device):
    return Rig(device)
