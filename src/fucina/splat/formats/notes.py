"""What training knows and a `.ply` cannot say, in a small file beside it."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from fucina.progress import log
from fucina.splat.bearings import Bearings
from fucina.splat.splats import Splats, unit_vectors
from fucina.storage import atomic_write

SUFFIX = ".fucina.json"
_MAX_BYTES = 1 << 16

_Vector = tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class Notes(BaseModel):
    version: Literal[1]
    splats: int
    """Notes with another count are of splats that have since been replaced."""
    antialiased: bool
    up: _Vector
    centre: _Vector
    eye: _Vector
    field_of_view: float = Field(gt=0, lt=np.pi)
    rotation: tuple[_Vector, _Vector, _Vector]
    """With `translation`, what moved the splats away from their scene's cameras."""
    translation: _Vector

    @model_validator(mode="after")
    def _has_directions(self) -> "Notes":
        if not any(self.up) or self.eye == self.centre:
            raise ValueError("a direction has no length")
        rotation = np.array(self.rotation)
        if not np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-4):
            raise ValueError("the rotation is not orthonormal")
        return self

    @property
    def bearings(self) -> Bearings:
        up, centre, eye = map(np.array, (self.up, self.centre, self.eye))
        motion = np.vstack([np.c_[self.rotation, self.translation], (0, 0, 0, 1)])
        return Bearings(unit_vectors(up), centre, eye, self.field_of_view, motion)


def write_notes(path: Path, splats: Splats, bearings: Bearings) -> None:
    notes = Notes(
        version=1,
        splats=len(splats),
        antialiased=splats.antialiased,
        up=bearings.up.tolist(),
        centre=bearings.centre.tolist(),
        eye=bearings.eye.tolist(),
        field_of_view=bearings.field_of_view,
        rotation=bearings.motion[:3, :3].tolist(),
        translation=bearings.motion[:3, 3].tolist(),
    )
    with atomic_write(path) as file:
        file.write(notes.model_dump_json(indent=2).encode() + b"\n")


def read_notes(path: Path, splats: Splats) -> Notes | None:
    """Notes are a help, so splats open without them, and with a warning if they are unfit."""
    try:
        with path.open("rb") as file:
            notes = Notes.model_validate_json(file.read(_MAX_BYTES).decode("utf-8-sig"))
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError, ValidationError):
        log.warning("Ignored %s: it is unreadable, or from a later release.", path)
        return None
    if notes.splats != len(splats):
        log.warning("Ignored %s: it is of %d splats, not %d.", path, notes.splats, len(splats))
        return None
    return notes
