import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def fucina_home():
    """Keep the tests' caches apart from the user's. Compiled kernels last from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        home = Path(os.environ.get("FUCINA_TEST_HOME", ROOT / "build" / "test-home"))
        patch.setenv("FUCINA_HOME", str(home))
        yield home


@pytest.fixture(scope="session")
def test_data():
    folder = Path(os.environ.get("FUCINA_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no test data at {folder}; set FUCINA_TEST_DATA")
    return folder
