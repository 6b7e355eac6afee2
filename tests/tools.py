"""Programs that some tests need, and that a developer's machine may lack."""

import os

import pytest


def missing(reason):
    """Skip the test; or fail it under `.ci/run`, which installs what the quick tests need."""
    if os.environ.get("FUCINA_TEST_HAS_TOOLS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
