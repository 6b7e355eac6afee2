import pytest

from tests.llm.server.rig import Puppet, serving
from tests.llm.text.dialects import FAMILIES


@pytest.fixture(scope="session")
def troupe():
    """One server with a puppet for each family, which is served under that family's name.

    They stream as a GPU does, after each step, so that replies are cut in many places.
    """
    puppets = {name: Puppet(name, as_gpu=True) for name in FAMILIES}
    with serving(puppets) as clients:
        clients.puppets = puppets
        yield clients


@pytest.fixture
def staged(troupe):
    for puppet in troupe.puppets.values():
        puppet.say(None)
    return troupe
