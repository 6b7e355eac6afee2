import pytest

from tests.cross.device import EmulatedCpu
from tests.cross.machines import MACHINES


@pytest.fixture(scope="package")
def wine_stays():
    """Wine's server leaves with its last process, and drops one that is just starting."""
    with EmulatedCpu(MACHINES["windows"], threads=1):
        yield


@pytest.fixture
def device(request):
    """A test names the machines, as indirect parameters."""
    if request.param == "windows":
        request.getfixturevalue("wine_stays")
    with EmulatedCpu(MACHINES[request.param]) as emulated:
        yield emulated
