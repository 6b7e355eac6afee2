"""The options and the output that the commands which write records share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fucina.cli.output import print_lines
from fucina.errors import InputError
from fucina.progress import log

if TYPE_CHECKING:
    from fucina.evidence.records import Record

TargetArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL_OR_SCENE]", help="A model, or the folder of a scene.", show_default=False
    ),
]
ShapeOption = Annotated[
    str | None, typer.Option(help="In place of a model, random weights: 1.7b, 8b or 30b-a3b.")
]
MixtureOption = Annotated[
    str | None, typer.Option(help="The format of a checkpoint or a shape.", show_default="Q8_0")
]
PromptOption = Annotated[
    int | None, typer.Option(min=1, help="A model's prompt, in tokens.", show_default="128")
]
DecodeOption = Annotated[
    int | None, typer.Option(min=0, help="Steps of decoding after it.", show_default="16")
]
DepthOption = Annotated[
    int | None, typer.Option(min=0, help="Cached tokens before it.", show_default="0")
]
BatchOption = Annotated[
    int | None, typer.Option(min=1, max=128, help="Sequences side by side.", show_default="1")
]
CheckpointOption = Annotated[
    Path | None,
    typer.Option(
        "--from", help="The stage of a scene's training: a run's folder, checkpoint or .ply."
    ),
]
ResolutionOption = Annotated[
    int | None, typer.Option(min=1, help="Shrink a scene's photographs to this longer side.")
]
RecordOption = Annotated[Path | None, typer.Option(help="Also write the JSON record to this file.")]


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
    from fucina.storage import atomic_write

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
    if found := record.contention:
        for note in found.notes:
            log.warning("%s%s", note, " The record is marked contended." * found.contended)
