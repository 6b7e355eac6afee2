"""The examples in the help, run in one folder as a newcomer might."""

import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
from huggingface_hub.constants import HF_HOME

from tests.cli.terminals import spawn
from tests.cli.tree import COMMANDS, examples_in

pytestmark = [pytest.mark.slow, pytest.mark.hub]

# These make what other examples use, and these take it away.
FIRST = [("compile",), ("splat", "demo"), ("models", "add"), ("chat",)]
LAST = [("models", "remove"), ("sessions", "remove")]
SERVERS = [("serve",), ("splat", "view")]
PATIENCE = 1800


def test_every_example_runs(command, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(HF_HOME))
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("book.txt").write_text("The smith heats the iron, and then she strikes it. " * 250)
    examples = []
    for path in [*FIRST, *(path for path in COMMANDS if path not in FIRST + LAST), *LAST]:
        for words in examples_in(command(*path, "--help")[1]):
            if words in examples:
                continue
            examples.append(words)
            if path in SERVERS:
                serve_until_interrupted([*words, "--port", "0"])
                continue
            run = [sys.executable, "-m", "fucina", *words]
            result = subprocess.run(
                run, input="Hello\n", capture_output=True, text=True, timeout=PATIENCE
            )
            assert result.returncode == 0, (words, result.stdout, result.stderr)


def serve_until_interrupted(words):
    with spawn(*words, timeout=PATIENCE) as process:
        process.expect(r"http://(127\.0\.0\.1|localhost):\d+")
        process.sendintr()
        process.expect(pexpect.EOF)
        assert "Traceback" not in process.before
