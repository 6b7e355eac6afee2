"""Read posed photographs in the layouts that the field's tools write."""

import os
from dataclasses import replace
from pathlib import Path

from fucina.errors import FormatError, InputError
from fucina.progress import log
from fucina.splat.arguments import as_whole
from fucina.splat.scenes.archive import is_archive, unpacked
from fucina.splat.scenes.colmap import find_models, read_colmap
from fucina.splat.scenes.images import PhotoFinder
from fucina.splat.scenes.scene import Points, Scene, View, digest_views, largest_sides, spread
from fucina.splat.scenes.transforms import find_transforms, read_transforms

__all__ = [
    "MAX_RESOLUTION",
    "Points",
    "Scene",
    "View",
    "digest_views",
    "is_scene",
    "largest_sides",
    "load_scene",
    "require_resolution",
    "spread",
]

MAX_RESOLUTION = 1920
"""By default, photographs are shrunk until their long side is no longer."""
HOLD_OUT_EVERY = 8


def load_scene(
    path: str | os.PathLike[str], max_resolution: int | None = None, hold_out: bool = False
) -> Scene:
    """With `hold_out`, a scene that has no split gives every 8th view to `test`."""
    max_resolution = require_resolution(max_resolution)
    scene = _read(unpacked(Path(path)))
    splits = {
        split: [view.within(max_resolution) for view in views]
        for split, views in scene.splits.items()
    }
    if held_out := hold_out and set(splits) == {"train"}:
        splits["test"] = splits["train"][::HOLD_OUT_EVERY]
        del splits["train"][::HOLD_OUT_EVERY]
    return replace(scene, path=Path(path), splits=splits, held_out=held_out)


def require_resolution(longest: int | None) -> int:
    """Return the long side that photographs are shrunk to."""
    return MAX_RESOLUTION if longest is None else as_whole("max_resolution", longest, 1, 2**31 - 1)


def is_scene(path: Path) -> bool:
    """Tell whether a folder has camera poses, without reading them. Any `.zip` may have."""
    if is_archive(path):
        return True
    return os.path.exists(path) and bool(find_transforms(path) or find_models(path))  # noqa: PTH110


def _read(path: Path) -> Scene:
    if not os.path.exists(path):  # noqa: PTH110, since Path.exists raises for an overlong name
        raise InputError(f"There is no scene at {path}.")
    finder = PhotoFinder()
    if files := find_transforms(path):
        scene = read_transforms(path, files, finder)
    elif models := find_models(path):
        scene = read_colmap(path, models, finder)
    else:
        raise FormatError(
            f"{path} has no camera poses: neither transforms.json, nor transforms_train.json, "
            "nor a COLMAP model in sparse/. From photographs or a video, `splat train` solves "
            "them, and keeps the scene in OUTPUT/scene."
        )
    example = f", such as {finder.missing[0]}" if finder.missing else ""
    if not any(scene.splits.values()):
        if not finder.missing:
            raise FormatError(f"The camera poses in {path} list no images.")
        raise FormatError(f"{path} has no images: {len(finder.missing)} are missing{example}.")
    if finder.missing:
        log.warning("Skipped %d images that are missing%s.", len(finder.missing), example)
    return scene
