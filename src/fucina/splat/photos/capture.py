"""What there is to solve poses from: a folder of photographs, or a video."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from fucina.errors import FormatError, InputError
from fucina.splat.scenes import is_scene
from fucina.splat.scenes.archive import unpacked

LEAST_PHOTOS = 3
MOST_FRAMES = 5000
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".heic", ".heif", ".png", ".webp", ".tif", ".tiff", ".bmp")
CONTAINERS = {".mp4": "mov", ".mov": "mov", ".m4v": "mov", ".mkv": "matroska", ".webm": "matroska"}
"""FFmpeg's reader for each kind of video. Left to guess, it would follow playlists too."""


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
