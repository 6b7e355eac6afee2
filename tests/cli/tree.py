"""The tree of commands, and the examples in their help."""

import re
import shlex

import typer

from fucina.cli import app

ROOT = typer.main.get_command(app)


def _walk(command, path):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from _walk(each, (*path, name))


COMMANDS = dict(_walk(ROOT, ()))


def examples_in(help_text):
    """Return each example's words after `fucina`, as a shell would read them from the screen."""
    block = re.search(r"^ *Examples?:\n(.*?)(\n\n|\Z)", help_text, re.DOTALL | re.MULTILINE)
    assert block, help_text
    examples = [shlex.split(line) for line in block[1].replace("\\\n", "").splitlines()]
    assert all(words[0] == "fucina" for words in examples), help_text
    return [words[1:] for words in examples]


def parse(words):
    """Return the values that a real run would get, and run nothing."""
    command = ROOT
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
    with command.make_context(name, words) as context:
        return context.params
