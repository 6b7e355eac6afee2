"""A run between two steps, as one `.npz` file."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import FormatError, InputError, StorageError, UnsupportedError
from fucina.splat.arguments import as_switch, as_whole
from fucina.splat.kernels.layout import EXPOSURE
from fucina.splat.photos.capture import LEAST_PHOTOS, MOST_FRAMES
from fucina.splat.scenes import MAX_RESOLUTION, Scene, digest_views, require_resolution
from fucina.splat.training.model import ROWS, Tables
from fucina.splat.training.recipe import Recipe, Settings
from fucina.splat.training.trainer import Snapshot
from fucina.storage import atomic_write

VERSION = 2
"""Version 1 lacks exposures, and the settings that came with them, which then are off."""
CHECKPOINT_NAME = "checkpoint.npz"
_EXPOSURE_FLOATS = EXPOSURE.itemsize // 4
# `zipfile` raises a RuntimeError for a flag or a method that it does not support.
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_DAMAGE = (*_ZIP_DAMAGE, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Source:
    """Which views a run trains on: how its scene is read, and what that gave."""

    max_resolution: int = MAX_RESOLUTION
    hold_out: bool = False
    frames: int | None = None
    """How many to take of a video."""
    views: str | None = None
    """The digest of the training views, once they have been read."""

    def __post_init__(self) -> None:
        settle = partial(object.__setattr__, self)
        settle("max_resolution", require_resolution(self.max_resolution))
        settle("hold_out", as_switch("hold_out", self.hold_out))
        if self.frames is not None:
            settle("frames", as_whole("frames", self.frames, LEAST_PHOTOS, MOST_FRAMES))


def save_checkpoint(path: Path, snapshot: Snapshot, source: Source) -> None:
    header = {
        "version": VERSION,
        "source": asdict(source),
        "settings": asdict(snapshot.settings),
        "recipe": asdict(snapshot.recipe),
        "scene_size": snapshot.scene_size,
        "step": snapshot.step,
    }
    arrays = snapshot.tables._asdict()
    if snapshot.exposures is not None:
        arrays["exposures"] = snapshot.exposures.view((np.float32, _EXPOSURE_FLOATS))
    with atomic_write(path) as file:
        np.savez(file, header=json.dumps(header), **arrays)


def load_checkpoint(path: Path) -> tuple[Snapshot, Source]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            # NumPy believes an array's own header, and may never get as far as its checksum.
            if name := zipfile.ZipFile(file).testzip():
                raise ValueError(f"{name} fails its checksum")
            header = json.loads(archive["header"].item())
            if header["version"] > VERSION:
                raise UnsupportedError(
                    f"{path} is a checkpoint of version {header['version']}, and this release "
                    f"reads version {VERSION}. Upgrade fucina."
                )
            return _snapshot(header, archive), Source(**header["source"])
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise FormatError(f"{path} is cut off or damaged ({error}). Train again.") from error


def _snapshot(header: dict[str, Any], arrays: Mapping[str, Array]) -> Snapshot:
    settings = Settings(**header["settings"])
    recipe = Recipe(**{name: _frozen(value) for name, value in header["recipe"].items()})
    tables = Tables(*(arrays[name] for name in Tables._fields))
    count, step = len(tables.parameters), int(header["step"])
    if [table.shape for table in tables] != [(count, rows) for rows in ROWS] or not count:
        raise ValueError("its arrays have the wrong shapes")
    if not 0 <= step <= settings.steps:
        raise ValueError(f"it is at step {step} of {settings.steps}")
    exposures = arrays["exposures"].view(EXPOSURE)[:, 0] if settings.exposure and step else None
    return Snapshot(settings, recipe, float(header["scene_size"]), step, tables, exposures)


def require_views(path: Path, source: Source, scene: Scene) -> Source:
    """Refuse a scene that is not the checkpoint's, and return the source with its digest."""
    digest = digest_views(scene.views("train"))
    if source.views not in (None, digest):
        raise InputError(f"{path} is of a run on other views than those of {scene.path}.")
    return replace(source, views=digest)


def _frozen(value: Any) -> Any:
    """JSON has made lists of the recipe's tuples."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
