"""Printing. Text from files and models must not be able to steer the terminal."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

import typer

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, other than tabs and line ends, as escapes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        typer.echo(printable(line).replace("\n", r"\n"))


def print_result(as_json: bool, fields: Mapping[str, object], summary: str) -> None:
    print_lines([json.dumps(fields, default=str) if as_json else summary])


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table, with its columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
