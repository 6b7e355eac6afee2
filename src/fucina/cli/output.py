"""Printing. Text from files and models must not be able to steer the terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

import typer

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, other than tabs and line ends, as escapes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        typer.echo(printable(line).replace("\n", r"\n"))


def print_json(value: object) -> None:
    """Print one line of ASCII. Paths become strings."""
    typer.echo(json.dumps(value, default=str))


def print_result(as_json: bool, value: object, lines: Iterable[str]) -> None:
    if as_json:
        print_json(value)
    else:
        print_lines(lines)


def print_piece(text: str) -> None:
    """Print part of a reply at once. A pipe gets it exactly as the model wrote it."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table, with its columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
