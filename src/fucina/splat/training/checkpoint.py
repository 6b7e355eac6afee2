"""A run between two steps, as one `.npz` file."""

import hashlib
import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from fucina.errors import FormatError, InputError, StorageError, UnsupportedError
from fucina.splat.kernels.layout import EXPOSURE
from fucina.splat.scenes import Scene
from fucina.splat.training.model import ROWS, Tables
from fucina.splat.training.recipe import Recipe, Settings
from fucina.splat.training.trainer import Snapshot
from fucina.storage import atomic_write

VERSION = 2
"""Version 1 lacks exposures, and the settings that came with them, which then are off."""
CHECKPOINT_NAME = "checkpoint.npz"
_EXPOSURE_FLOATS = EXPOSURE.itemsize // 4


def save_checkpoint(path: Path, snapshot: Snapshot, source: dict[str, Any]) -> None:
    """`source` says, in JSON's types, which views the run trains on."""
    header = {
        "version": VERSION,
        "source": source,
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


def load_checkpoint(path: Path) -> tuple[Snapshot, dict[str, Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            header = json.loads(archive["header"].item())
            if header["version"] > VERSION:
                raise UnsupportedError(
                    f"{path} is a checkpoint of version {header['version']}, and this release "
                    f"reads version {VERSION}. Upgrade fucina."
                )
            tables = Tables(*(archive[name] for name in Tables._fields))
            exposures = (
                archive["exposures"].view(EXPOSURE)[:, 0] if "exposures" in archive else None
            )
        settings = Settings(**header["settings"])
        recipe = Recipe(**{name: _frozen(value) for name, value in header["recipe"].items()})
        count, step = len(tables.parameters), int(header["step"])
        if [table.shape for table in tables] != [(count, rows) for rows in ROWS] or not count:
            raise ValueError("its arrays have the wrong shapes")
        if not 0 <= step <= settings.steps:
            raise ValueError(f"it is at step {step} of {settings.steps}")
        snapshot = Snapshot(settings, recipe, float(header["scene_size"]), step, tables, exposures)
        return snapshot, dict(header["source"])
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is cut off or damaged ({error}). Train again.") from error


def require_views(path: Path, source: dict[str, Any], scene: Scene) -> str:
    """Refuse a scene that is not the checkpoint's. Return its digest, which a move leaves alone."""
    views = scene.views("train")
    photographs = [(view.path.name, view.camera.width, view.camera.height) for view in views]
    eyes = np.round([view.camera.eye for view in views], 4) + 0.0  # Adding zero turns -0 into 0.
    digest = hashlib.sha256(ascii(photographs).encode() + eyes.tobytes()).hexdigest()
    if source.get("views", digest) != digest:
        raise InputError(f"{path} is of a run on other views than those of {scene.path}.")
    return digest


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
