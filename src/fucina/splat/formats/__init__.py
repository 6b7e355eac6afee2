"""The files that splats are stored in. A file's name says which format it has."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fucina.errors import InputError, StorageError, UnsupportedError
from fucina.progress import log
from fucina.splat.bearings import Bearings, parse_axis
from fucina.splat.formats import compressed_ply, dot_splat, notes, ply, sog, spz
from fucina.splat.splats import Splats
from fucina.storage import atomic_write

__all__ = [
    "FORMATS",
    "RESULT_NAME",
    "Format",
    "format_of",
    "load",
    "load_for_scene",
    "load_with_bearings",
    "require_free",
    "save",
]

RESULT_NAME = "splats.ply"


@dataclass(frozen=True)
class Format:
    name: str
    """What a file's name ends with, after a dot."""
    read: Callable[[Path], Splats]
    write: Callable[[BinaryIO, Splats], None]
    records_antialiasing: bool


def _read_either_ply(path: Path) -> Splats:
    data = ply.open_ply(path)
    if compressed_ply.is_compressed(data):
        return compressed_ply.read_compressed_ply(path, data)
    return ply.read_ply(path, data)


FORMATS = {
    entry.name: entry
    for entry in (
        Format("ply", _read_either_ply, ply.write_ply, False),
        Format("compressed.ply", _read_either_ply, compressed_ply.write_compressed_ply, True),
        Format("splat", dot_splat.read_dot_splat, dot_splat.write_dot_splat, False),
        Format("spz", spz.read_spz, spz.write_spz, True),
        Format("sog", sog.read_sog, sog.write_sog, True),
    )
}


def format_of(path: Path) -> Format:
    for name in sorted(FORMATS, key=len, reverse=True):
        if path.name.lower().endswith(f".{name}"):
            return FORMATS[name]
    raise UnsupportedError(f"The name of {path} ends in none of .{', .'.join(FORMATS)}.")


def load(path: str | os.PathLike[str]) -> Splats:
    """Read a `.ply`, `.compressed.ply`, `.splat`, `.spz` or `.sog`, or a folder that `train` wrote.

    Whatever the format, the values come in the axes and conventions of a `.ply`. `antialiased` is
    set if the file says so, or the notes that `train` leaves beside it.
    """
    return _read(Path(path))[0]


def load_with_bearings(
    path: Path, up: str | None = None, antialias: bool = False
) -> tuple[Splats, Bearings | None]:
    """Read the splats that are finite: one that is not would spoil every tile that it reaches.

    There are bearings if training left its notes beside the file, or `up` names an axis.
    `antialias` says that the splats were trained with it, whether or not their file does.
    """
    axis = None if up is None else parse_axis(up)
    splats, bearings = _read(path)
    splats = replace(_finite(splats), antialiased=splats.antialiased or antialias)
    if axis is not None:
        motion = bearings.motion if bearings else np.eye(4)
        bearings = replace(Bearings.of_points(splats.means, axis), motion=motion)
    return splats, bearings


def load_for_scene(path: Path, antialias: bool = False) -> Splats:
    """Read splats for their scene's cameras, even if they were levelled since."""
    splats, bearings = load_with_bearings(path, antialias=antialias)
    return bearings.in_scene(splats) if bearings else splats


def save(path: Path, splats: Splats, bearings: Bearings | None = None) -> int:
    """Write the splats whose values are all finite, in place of any file there, and count them.

    Notes go beside it if there are bearings, or if the format would forget anti-aliasing.
    """
    chosen, splats = format_of(path), _finite(splats)
    with atomic_write(path) as file:
        chosen.write(file, splats)
    if bearings or (splats.antialiased and not chosen.records_antialiasing):
        notes.write_notes(_notes_path(path), splats, bearings or Bearings.of_points(splats.means))
    else:
        _notes_path(path).unlink(missing_ok=True)
    return len(splats)


def require_free(path: Path, overwrite: bool) -> None:
    """Refuse to lose a file unasked."""
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or use --overwrite.")


def _read(path: Path) -> tuple[Splats, Bearings | None]:
    file = path / RESULT_NAME if os.path.isdir(path) else path  # noqa: PTH112 (never raises)
    if file.suffix.lower() == ".ksplat":
        raise UnsupportedError(f"{file} is a .ksplat file. Convert it to .ply first.")
    read = FORMATS.get(file.suffix[1:].lower(), FORMATS["ply"]).read
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            splats = read(file)
    except OSError as error:
        raise StorageError(f"Could not read {file}: {error.strerror}.") from error
    if (noted := notes.read_notes(_notes_path(file), splats)) is None:
        return splats, None
    return replace(splats, antialiased=splats.antialiased or noted.antialiased), noted.bearings


def _finite(splats: Splats) -> Splats:
    if (finite := splats.finite()).all():
        return splats
    log.warning("Left out %d splats that hold NaN or infinity.", (~finite).sum())
    return splats.select(finite)


def _notes_path(path: Path) -> Path:
    return path.with_name(path.name + notes.SUFFIX)
