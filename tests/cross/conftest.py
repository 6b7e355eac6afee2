import pytest

from tests.cross.device import EmulatedCpu
from tests.cross.machines import MACHINES


@pytest.fixture
def device(request):
    """A test names the machines, as indirect parameters."""
    with EmulatedCpu(MACHINES[request.param]) as emulated:
        yield emulated
