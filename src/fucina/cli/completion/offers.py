"""What may come next in a command line. A value's placeholder in the help says what it can be.

A shell runs `fucina` with the line up to its cursor in `_FUCINA_COMPLETE`. The answer's first line
is `files` if the shell should add files, and else `words`. Each further line is a word, a tab and a
description. Installed scripts are copies, so this exchange must not change.
"""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from fucina.storage import data_dir

LINE_VARIABLE = "_FUCINA_COMPLETE"
SHELLS = ("bash", "zsh", "fish")

# The modules that own these words import NumPy, so they are repeated here. A test compares them.
CHOICES: dict[str, Sequence[str]] = {
    "AXIS": ("x", "y", "z", "-x", "-y", "-z"),
    "CLUSTER": ("local", "auto"),
    "DEVICE": ("auto", "cpu", "cuda", "webgpu", "metal"),
    "FORMAT": ("compressed.ply", "splat", "spz", "sog"),
    "PRESET": (
        *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M"),
        *("Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
        "Q2_K_S",
    ),
    "SHAPE": ("1.7b", "8b", "30b-a3b"),
    "SHELL": SHELLS,
}
MODELS = {"ARTIFACT", "MODEL", "MODEL_OR_SCENE", "SOURCE"}
PATHS = {"DIR", "FILE", "OUTPUT", "PATH", "SCENE", "SPLATS", "STAGE=NAME|FILE", *MODELS}

_SPELLED_OUT = re.compile(r"[a-z0-9_]+(\|[a-z0-9_]+)+")  # As in `white|black`.
_CURSOR = "\0"

Command: TypeAlias = Any  # typer keeps the base classes of these two private.
Parameter: TypeAlias = Any


def answer(root: Command, line: str) -> list[str]:
    *before, typed = _words(line)
    command, expected = _follow(root, before[1:])
    flag, equals, value = typed.partition("=")
    if equals and flag in _options(command):
        expected, typed = _options(command)[flag], value
    elif typed.startswith("-") and not _is_option(expected):
        expected = None

    if expected is not None:
        offers = dict.fromkeys(_values(expected.metavar), "")
    elif typed.startswith("-"):
        offers = {flag: option.help for flag, option in _options(command).items()}
        offers["--help"] = "Show the help."
    else:
        offers = {name: each.get_short_help_str(80) for name, each in _commands(command).items()}
    with_files = expected is not None and expected.metavar in PATHS
    return ["files" if with_files else "words"] + [
        f"{word}\t{about}"
        for word, about in offers.items()
        if word.startswith(typed) and word.isprintable()
    ]


def _words(line: str) -> list[str]:
    """Split as a shell does. The last word is what is typed so far, and may be in open quotes."""
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            return [word.removesuffix(_CURSOR) for word in shlex.split(line + _CURSOR + closing)]
    return [""]


def _follow(command: Command, words: Sequence[str]) -> tuple[Command, Parameter | None]:
    """Return the command that the words lead to, and the parameter whose value comes next."""
    open_option, given = None, 0
    for word in words:
        if open_option is not None:
            open_option = None
        elif word.startswith("-") and word != "-":
            option = _options(command).get(word)
            open_option = None if option is None or option.is_flag else option
        elif word in _commands(command):
            command = _commands(command)[word]
        else:
            given += 1
    arguments = [each for each in command.params if not _is_option(each)]
    unfilled = [each for at, each in enumerate(arguments) if at >= given or each.nargs == -1]
    return command, open_option or next(iter(unfilled), None)


def _commands(command: Command) -> dict[str, Command]:
    return getattr(command, "commands", {})


def _options(command: Command) -> dict[str, Parameter]:
    return {flag: each for each in command.params if _is_option(each) for flag in each.opts}


def _is_option(parameter: Parameter | None) -> bool:
    return parameter is not None and parameter.param_type_name == "option"


def _values(placeholder: str | None) -> Iterable[str]:
    if placeholder == "NAME" or placeholder in MODELS:
        return _model_names()
    if placeholder == "SESSION":
        return sorted(path.stem for path in data_dir("sessions").glob("*.json"))
    if placeholder and _SPELLED_OUT.fullmatch(placeholder):
        return placeholder.split("|")
    return CHOICES.get(placeholder or "", ())


def _model_names() -> list[str]:
    try:
        return sorted(json.loads(data_dir("models.json").read_bytes())["models"].keys())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []  # If the registry is damaged, a command will say how.
