"""From a folder of photographs, or a video, to a posed scene that is kept for later runs."""

import hashlib
import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from fucina.errors import FormatError, InputError, StorageError
from fucina.extras import needing
from fucina.progress import log
from fucina.splat.scenes import is_scene
from fucina.splat.scenes.archive import unpacked
from fucina.storage import workshop

VERSION = 1
SCENE_NAME = "scene"
LEAST_PHOTOS = 3
MOST_FRAMES = 5000
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".heic", ".heif", ".png", ".webp", ".tif", ".tiff", ".bmp")
CONTAINERS = {".mp4": "mov", ".mov": "mov", ".m4v": "mov", ".mkv": "matroska", ".webm": "matroska"}
"""FFmpeg's reader for each kind of video. Left to guess, it would follow playlists too."""

_LABEL = "capture.json"


@dataclass(frozen=True)
class Capture:
    """Photographs in the order of their names, or one video."""

    path: Path
    files: list[Path]

    @property
    def is_video(self) -> bool:
        return self.files[0].suffix.lower() in CONTAINERS

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def find_capture(path: Path) -> Capture | None:
    """Return what there is to solve at `path`: nothing if it has poses, or is not there."""
    place = unpacked(path)
    if not os.path.exists(place) or is_scene(place):  # noqa: PTH110 (never raises)
        return None
    if place.is_file() and place.suffix.lower() in CONTAINERS:
        return Capture(path, [place])
    for folder in (place, place / "images", place / "input"):
        files = sorted(f for f in folder.glob("*") if f.is_file() and not f.name.startswith("."))
        photos = [file for file in files if file.suffix.lower() in PHOTO_SUFFIXES]
        videos = [file for file in files if file.suffix.lower() in CONTAINERS]
        if len(photos) >= LEAST_PHOTOS:  # Any videos beside them are a phone's live photos.
            return Capture(path, photos)
        if len(videos) == 1:
            return Capture(path, videos)
        if videos:
            raise InputError(f"{path} holds {len(videos)} videos. Name one of them.")
    raise FormatError(
        f"{path} has no camera poses (transforms.json, or a COLMAP model in sparse/), and nothing "
        f"to solve them from. That takes a video ({', '.join(CONTAINERS)}), or a folder with "
        f"{LEAST_PHOTOS} or more photographs ({', '.join(PHOTO_SUFFIXES)}) directly in it."
    )


def posed_scene(
    capture: Capture,
    scene: Path,
    max_resolution: int,
    frames: int | None = None,
    overwrite: bool = False,
    threads: int | None = None,
) -> None:
    """Leave a levelled COLMAP scene of the capture at `scene`, unless that is there already."""
    if frames is not None and not (
        isinstance(frames, int) and LEAST_PHOTOS <= frames <= MOST_FRAMES
    ):
        raise InputError(f"frames must be from {LEAST_PHOTOS} to {MOST_FRAMES:,}, not {frames!r}.")
    label = {"version": VERSION, "digest": capture.digest(), "max_resolution": max_resolution}
    label["frames"] = frames if capture.is_video else None
    if os.path.lexists(scene):
        kept = _read_label(scene)
        if kept == label:
            log.info("Using the poses in %s.", scene)
            return
        if kept is None or capture.files[0].resolve().is_relative_to(scene.resolve()):
            raise InputError(f"{scene} is in the way of the poses. Choose another output folder.")
        if not overwrite:
            raise InputError(
                f"{scene} holds the poses of other pictures, or of other settings. "
                "Choose another folder, or use --overwrite."
            )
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


def _read_label(scene: Path) -> object:
    try:
        return json.loads((scene / _LABEL).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
