"""Tab completion: what is offered, and that real shells put it on the line."""

import os
import shutil
import sys

import pexpect
import pytest

from fucina.cli.completion import offers
from fucina.device.selection import BACKENDS
from fucina.llm.artifact.presets import WRITABLE
from fucina.llm.bench.shapes import SHAPES
from fucina.llm.runtime.memory import KV_TYPES
from fucina.llm.runtime.sessions import files
from fucina.llm.runtime.sessions.conversation import Conversation
from fucina.llm.sources import registry
from fucina.splat.evaluation import BACKGROUNDS
from fucina.splat.formats import FORMATS
from tests.cli.tree import COMMANDS, ROOT


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """A user's home, with two registered models and two sessions."""
    for variable in ("HOME", "ZDOTDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setenv("FUCINA_HOME", str(tmp_path / "fucina's home"))
    for name in ("granite", "smol"):
        registry.register(name, registry.Entry("owner/name"))
    for name in ("città", "my notes"):
        files.write_session(name, "smol", Conversation(), over=None)
    return tmp_path


def offered(line):
    return [each.partition("\t")[0] for each in offers.answer(ROOT, f"fucina {line}")]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("comp", ["words", "compile", "completion"]),
        ("splat tr", ["words", "train"]),
        ("run smol --te", ["words", "--temperature"]),
        ("run ", ["files", "granite", "smol"]),
        ("run --raw --system 'Be brief.' --kv=f32 s", ["files", "smol"]),
        ("run smol ", ["words"]),
        ("serve smol g", ["files", "granite"]),
        ("models remove ", ["words", "granite", "smol"]),
        ("run smol --device=c", ["words", "cpu", "cuda"]),
        ("splat view x --up -", ["words", "-x", "-y", "-z"]),
        ("compile smol -o ", ["files"]),
        ("chat smol --session ", ["words", "città", "my notes"]),
        ('sessions show "my n', ["words", "my notes"]),
        ("sessions show my\\ n", ["words", "my notes"]),
        ("nonsense --what x", ["words"]),
    ],
)
def test_what_is_offered(line, expected):
    assert offered(line) == expected


@pytest.mark.parametrize(
    ("line", "owned"),
    [
        ("run x --device", {"auto", "metal", *BACKENDS}),
        ("run x --quant", WRITABLE),
        ("run x --kv", KV_TYPES),
        ("bench --shape", SHAPES),
        ("splat eval --background", BACKGROUNDS),
        ("splat train --export", FORMATS.keys() - {"ply"}),
    ],
)
def test_the_choices_are_those_that_their_owners_take(line, owned):
    assert sorted(offered(f"{line} ")[1:]) == sorted(owned)


def test_each_placeholder_that_has_offers_is_in_use():
    used = {each.metavar for command in COMMANDS.values() for each in command.params}
    assert offers.CHOICES.keys() | offers.PATHS <= used


@pytest.mark.parametrize("text", ["{", "[]", '{"models": 5}'])
def test_a_damaged_registry_leaves_the_files(user, text):
    (user / "fucina's home" / "models.json").write_text(text)
    assert offered("run ") == ["files"]


def test_installing_twice_adds_one_line_and_keeps_the_rest(command, user):
    (user / "dotfile").write_bytes(b"# caf\xe9")
    (user / ".bashrc").symlink_to("dotfile")
    assert [command("completion", "bash", "--install")[0] for _ in range(2)] == [0, 0]
    kept, added = (user / "dotfile").read_bytes().splitlines()
    assert (kept, b"source" in added) == (b"# caf\xe9", True)
    assert "Choose bash, zsh, fish" in command("completion", "csh")[0]


TYPED = {
    "splat tr\t--devi\tcu\t": "[splat][train][--device][cuda]",
    "serve gra\tsmok\toth\t--kv=q\t": "[serve][granite][smoke.gguf][other model.gguf][--kv=q8_0]",
    "sessions show my\t": "[sessions][show][my notes]",
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zsh", "fish"))]
)
def test_a_real_shell_completes_the_line(command, user, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    assert command("completion", shell, "--install")[0] == 0
    for name in ("smoke.gguf", "other model.gguf"):
        (user / name).touch()
    (user / "fish" / "generated_completions").mkdir(parents=True)  # Else it reads all man pages.
    # This `fucina` asks the real one for offers. Run as a command, it shows what the line became.
    (program := user / "bin" / "fucina").parent.mkdir()
    program.write_text(
        f'#!/bin/sh\n[ -n "$_FUCINA_COMPLETE" ] && exec "{sys.executable}" -m fucina\n'
        'printf "[%s]" "$@"; echo " ran"\n'
    )
    program.chmod(0o755)
    environment = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}", "TERM": "xterm"}
    with pexpect.spawn(shell, ["-i"], cwd=user, env=environment, encoding="utf-8") as process:
        for keys, words in TYPED.items():
            process.send(f"fucina {keys}\r")
            process.expect(r"((?:\[[\w .=-]+\])+) ran", timeout=120)
            assert process.match[1] == words
