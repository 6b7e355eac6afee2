from pathlib import Path

import pytest

from fucina.llm import calibration


@pytest.fixture(scope="session")
def prose():
    """A file of about 1,300 of the tiny tokenizer's tokens."""
    return Path(calibration.__file__).with_name("probe.txt")
