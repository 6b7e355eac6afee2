"""The files that splats are stored in."""

import os
from pathlib import Path

from fucina.errors import UnsupportedError
from fucina.splat.formats.ply import read_ply, write_ply
from fucina.splat.splats import Splats

__all__ = ["RESULT_NAME", "load", "write_ply"]

RESULT_NAME = "splats.ply"

_OTHER_FORMATS = (".splat", ".spz", ".sog", ".ksplat")


def load(path: str | os.PathLike[str]) -> Splats:
    """Read a `.ply` in Inria's layout, or the `splats.ply` of a folder that training wrote."""
    file = Path(path)
    if file.is_dir():
        file /= RESULT_NAME
    if file.suffix.lower() in _OTHER_FORMATS:
        raise UnsupportedError(f"{file} is a {file.suffix} file. Convert it to .ply first.")
    return read_ply(file)
