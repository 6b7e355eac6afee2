import pytest

from fucina.splat.scenes import load_scene
from fucina.splat.tracer import write_scene


@pytest.fixture(scope="session")
def small_scene(tmp_path_factory):
    """The demo's scene at 40 × 40 pixels, with 12 training and 3 test views."""
    folder = tmp_path_factory.mktemp("scene")
    write_scene(folder, side=40, views=(12, 3))
    return folder


@pytest.fixture(scope="session")
def scene(small_scene):
    return load_scene(small_scene)
