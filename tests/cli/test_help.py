"""Every command's help, and the flags that commands share."""

import json
import subprocess
import sys
from pathlib import Path
from typing import get_type_hints

import pytest

from tests.cli.tree import COMMANDS, examples_in, parse

LEAVES = {" ".join(path): each for path, each in COMMANDS.items() if not hasattr(each, "commands")}


@pytest.mark.parametrize("path", COMMANDS, ids=lambda path: " ".join(("fucina", *path)))
def test_help_fits_80_columns_and_has_an_example_that_parses(command, monkeypatch, path):
    monkeypatch.setenv("COLUMNS", "80")
    status, text, _ = command(*path, "--help")
    assert status == 0
    assert max(map(len, text.splitlines())) <= 80
    assert "..." not in text.partition("Commands:")[2]
    for words in examples_in(text):
        assert tuple(words[: len(path)]) == path
        parse(words)


def test_every_parameter_is_explained():
    for name, command in LEAVES.items():
        for each in command.params:
            assert each.help, (name, each.name)
            assert each.metavar or each.is_flag, (name, each.name)
            # typer would spell `--device` as `--DEVICE` if only its metavar named it.
            assert all(flag.islower() for flag in each.opts), (name, each.name)


def without(flag):
    return {name for name, each in LEAVES.items() if all(flag not in p.opts for p in each.params)}


def test_what_computes_takes_a_device_and_threads_and_what_reports_takes_json():
    keeping = {name for name in LEAVES if name.startswith(("models", "sessions", "completion"))}
    no_kernels = keeping | {"inspect", "verify", "splat convert"}
    assert (without("--threads"), without("--device")) == (no_kernels, no_kernels | {"devices"})
    assert without("--json") == {
        *("chat", "serve", "splat view", "completion", "models add", "models remove"),
        *("sessions fork", "sessions rewind", "sessions remove"),
    }


def test_every_path_option_expands_a_tilde(command):
    seen = set()
    for name, leaf in LEAVES.items():
        example = examples_in(command(*name.split(), "--help")[1])[0]
        types = get_type_hints(leaf.callback)
        for each in leaf.params:
            if each.param_type_name == "option" and types[each.name] in (Path, Path | None):
                assert parse([*example, f"{each.opts[0]}=~/x"])[each.name] == Path.home() / "x"
                seen.add(each.opts[0])
    assert {"--output", "--record", "--from"} <= seen


LOADED = """
import contextlib, json, os, sys
import typer
before = set(sys.modules)
from fucina.cli import main
def run(*words):
    sys.argv[1:] = words
    with contextlib.suppress(SystemExit):
        main()
for path in json.loads(sys.argv[1]):
    run(*path, "--help")
for line in ("fucina ", "fucina run ", "fucina run -", "fucina sessions show "):
    os.environ["_FUCINA_COMPLETE"] = line
    run()
print(json.dumps(sorted(set(sys.modules) - before)), file=sys.stderr)
"""


def test_help_and_completion_load_nothing_heavy():
    words = [sys.executable, "-c", LOADED, json.dumps(list(COMMANDS))]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout.count("Usage: fucina") == len(COMMANDS)
    loaded = json.loads(result.stderr)
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages <= {"fucina", "typer"}
    assert not [name for name in loaded if name.startswith(("fucina.llm", "fucina.splat"))]
