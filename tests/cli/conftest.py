import io
import sys

import pytest

import fucina
from fucina.cli import main
from fucina.progress import log
from tests.homes import own_home
from tests.llm.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint("llama", folder)
    return fucina.compile(folder, folder / "tiny.gguf")


@pytest.fixture
def command(monkeypatch, capsys):
    """Give a function that returns a command's exit status or error, its stdout and its stderr."""
    for attribute in ("handlers", "propagate"):
        monkeypatch.setattr(log, attribute, getattr(log, attribute))
    level = log.level

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["fucina", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    yield run
    log.setLevel(level)


@pytest.fixture
def home(artifact, tmp_path, monkeypatch):
    return own_home(monkeypatch, tmp_path / "home")
