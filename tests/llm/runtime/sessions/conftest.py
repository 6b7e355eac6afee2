from contextlib import ExitStack

import pytest

import fucina
from tests.homes import own_home


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return own_home(monkeypatch, tmp_path / "home")


@pytest.fixture
def load(tiny_gguf, home):
    """Each call is like a restart: a model with nothing in memory."""
    with ExitStack() as stack:
        yield lambda path=tiny_gguf, **options: stack.enter_context(
            fucina.load(path, "cpu", threads=1, **options)
        )
