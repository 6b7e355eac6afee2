"""Printing and saving the records of `check`, `profile`, `ab`, `audit` and `bench`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fucina.cli.options import expand_home
from fucina.cli.output import print_lines
from fucina.errors import InputError
from fucina.progress import log
from fucina.storage import atomic_write

if TYPE_CHECKING:
    from fucina.evidence.records import Record

RecordOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", callback=expand_home, help="Also write the JSON record to this file."
    ),
]


def require_writable(*paths: Path | None) -> None:
    """Refuse now what would be refused after minutes of work."""
    given = [path.absolute() for path in paths if path is not None]
    for path in given:
        folder = next(parent for parent in path.parents or [path] if parent.exists())
        if (path.exists() and not path.is_file()) or not folder.is_dir():
            raise InputError(f"{path} cannot be written as a file. Choose another name.")
        if path.exists() and path.suffix.lower() not in (".json", ".html"):
            raise InputError(f"{path} exists, and is no record or report. Choose another name.")
        if not os.access(folder, os.W_OK):
            raise InputError(f"The folder {folder} cannot be written to.")
        if given.count(path) > 1:
            raise InputError(f"{path} is named for two outputs.")


def save(path: Path | None, text: str) -> None:
    if path is not None:
        with atomic_write(path) as file:
            file.write(text.encode(errors="backslashreplace"))
        log.info("Wrote %s", path)


def publish(record: "Record", path: Path | None, as_json: bool, lines: Iterable[str]) -> None:
    """Print a record, or what it is of and then `lines`; and save it."""
    if as_json:
        typer.echo(record.to_json())
    else:
        print_lines([*record.heading(), *lines])
    save(path, record.to_json() + "\n")
    if contention := record.contention:
        mark = " The record is marked contended." if contention.contended else ""
        for note in contention.notes:
            log.warning("%s%s", note, mark)
