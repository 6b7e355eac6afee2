"""From a folder of photographs, or a video, to a posed scene that is kept for later runs."""

import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

from fucina.errors import InputError, StorageError
from fucina.extras import needing
from fucina.progress import log
from fucina.splat.photos.capture import Capture
from fucina.storage import workshop

VERSION = 1
SCENE_NAME = "scene"

_LABEL = "capture.json"
"""Says what a scene was solved from, and so that the folder is fucina's to replace."""


def posed_scene(
    capture: Capture,
    scene: Path,
    max_resolution: int,
    frames: int | None = None,
    overwrite: bool = False,
    threads: int | None = None,
) -> None:
    """Leave a levelled COLMAP scene of the capture at `scene`, unless that is there already."""
    label = {
        "version": VERSION,
        "digest": capture.digest(),
        "max_resolution": max_resolution,
        "frames": frames if capture.is_video else None,
    }
    if os.path.lexists(scene):
        if (kept := _read_label(scene)) == label:
            log.info("Using the poses in %s.", scene)
            return
        _require_replaceable(scene, kept, capture, overwrite)
    with needing("photos", f"{capture.path} has no camera poses, and solving them"):
        from fucina.splat.photos import poses, stills, video

    start = time.perf_counter()
    try:
        with workshop(scene.parent) as private:
            draft = private / SCENE_NAME
            (images := draft / "images").mkdir(parents=True)
            if capture.is_video:
                groups = [video.write_sharpest(capture.files[0], images, max_resolution, frames)]
            else:
                groups = stills.write_upright(capture.files, images, max_resolution)
            placed = poses.solve(capture, groups, draft, private, threads)
            (draft / _LABEL).write_text(json.dumps(label))
            shutil.rmtree(scene, ignore_errors=True)
            draft.rename(scene)
    except OSError as error:
        raise StorageError(f"Could not write {scene}: {error.strerror or error}.") from error
    total, seconds = sum(map(len, groups)), time.perf_counter() - start
    log.info(
        "Placed %d of %d images in %.0f s, and kept them in %s.", placed, total, seconds, scene
    )
    if 2 * placed < total:
        log.warning("Most of the images are left out. Each should overlap the last by two thirds.")


def _read_label(scene: Path) -> dict[str, Any] | None:
    """Another program's file of that name is no label."""
    try:
        label = json.loads((scene / _LABEL).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    is_ours = isinstance(label, dict) and {"version", "digest", "max_resolution"} <= label.keys()
    return label if is_ours else None


def _require_replaceable(
    scene: Path, label: dict[str, Any] | None, capture: Capture, overwrite: bool
) -> None:
    if label is None or capture.files[0].resolve().is_relative_to(scene.resolve()):
        raise InputError(f"{scene} is in the way of the poses. Choose another output folder.")
    if not overwrite:
        is_later = label["version"] != VERSION
        origin = "from a later release" if is_later else "of other pictures, or of other settings"
        raise InputError(
            f"{scene} holds poses {origin}. Choose another folder, or use --overwrite."
        )
