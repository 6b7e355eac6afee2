"""Posed photographs, and what a reader of any layout hands over."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fucina.device.buffer import Array, ceil_div
from fucina.errors import InputError
from fucina.splat.camera import Camera
from fucina.splat.scenes.lens import Lens

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class View:
    path: Path
    camera: Camera
    """Of the photograph as it is used: undistorted, and at a size that need not be its file's."""
    upright: bool = False
    """Whether the file's EXIF rotation is to be applied."""
    lens: Lens | None = None
    """What took the file, unless that was a pinhole."""
    mask: Path | None = None
    """An image that is black where the photograph is to be ignored."""

    def resized(self, width: int, height: int) -> "View":
        return replace(self, camera=self.camera.resized(width, height))

    def shrunk(self, factor: float) -> "View":
        return replace(self, camera=self.camera.shrunk(factor))

    def within(self, longest_side: float) -> "View":
        return replace(self, camera=self.camera.within(longest_side))


def largest_sides(views: Sequence[View]) -> tuple[int, int]:
    """Return the width and the height of a canvas that holds any of the views."""
    return max(view.camera.width for view in views), max(view.camera.height for view in views)


def digest_views(views: Sequence[View]) -> str:
    """Of their names and cameras, so that moving a scene's folder does not change it."""
    names = [(view.path.name, view.camera.width, view.camera.height) for view in views]
    cameras = (view.camera for view in views)
    numbers = [(*c.world_to_camera.flat, c.fx, c.fy, c.cx, c.cy) for c in cameras]
    rounded = np.round(numbers, 4) + 0.0  # Adding zero turns -0 into 0.
    return hashlib.sha256(ascii(names).encode() + rounded.tobytes()).hexdigest()


def spread(views: Sequence[View], most: int) -> Sequence[View]:
    """Return at most so many views, evenly apart."""
    return views[:: ceil_div(len(views), most)]


@dataclass(frozen=True, eq=False)
class Points:
    positions: Array = field(default_factory=lambda: np.zeros((0, 3)))
    colours: Array = field(default_factory=lambda: np.zeros((0, 3)))
    """From 0 to 1."""


@dataclass(frozen=True, eq=False)
class Scene:
    path: Path
    splits: dict[str, list[View]]
    points: Points
    held_out: bool = False
    """Whether `test` was taken out of the training views, for want of a split."""

    def views(self, split: str) -> list[View]:
        if not self.splits.get(split):
            present = ", ".join(name for name, views in self.splits.items() if views)
            raise InputError(f"{self.path} has no {split!r} views. It has: {present}.")
        return self.splits[split]
