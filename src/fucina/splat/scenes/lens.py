"""Distorted cameras, and their photographs as a pinhole would have taken them."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import InputError
from fucina.splat.camera import MAX_SIDE, Camera

WIDEST = 2.0
"""The tangent of the largest angle from the axis to a side of an undistorted picture: 63°."""
_BORDER = np.linspace(0, 1, 33)


@dataclass(frozen=True)
class Distortion:
    """OpenCV's terms, of which COLMAP's and nerfstudio's models are special cases."""

    fisheye: bool = False
    """Whether they apply to a ray's angle from the axis, and not to its tangent."""
    radial: tuple[float, ...] = ()
    """Of r², r⁴ and so on."""
    divisor: tuple[float, ...] = ()
    tangential: tuple[float, float] = (0, 0)
    prism: tuple[float, float] = (0, 0)

    def __post_init__(self) -> None:
        if not all(abs(term) < 1e9 for term in self._terms):
            raise InputError("The camera's distortion is not finite.")

    def __bool__(self) -> bool:
        return self.fisheye or any(self._terms)

    @property
    def _terms(self) -> tuple[float, ...]:
        return *self.radial, *self.divisor, *self.tangential, *self.prism

    def apply(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Move points of the plane z = 1 to where the lens shows them."""
        if self.fisheye:
            tangent = np.hypot(x, y) + 1e-12
            bend = np.arctan(tangent) / tangent
            x, y = x * bend, y * bend
        squared = x * x + y * y
        (p1, p2), (s1, s2) = self.tangential, self.prism
        scale = _series(self.radial, squared) / _series(self.divisor, squared)
        scale = scale + 2 * p1 * y + 2 * p2 * x
        return x * scale + (p2 + s1) * squared, y * scale + (p1 + s2) * squared

    def reach(self) -> float:
        """Return the radius at which the polynomial folds back, and stops describing a lens."""
        radii = np.linspace(0, 2 * WIDEST, 1000)
        shown, _ = replace(self, tangential=(0, 0), prism=(0, 0)).apply(radii, 0 * radii)
        return float(radii[np.append(np.diff(shown) > 0, False).argmin()])


def _series(terms: tuple[float, ...], squared: Array) -> Array | float:
    total: Array | float = 0.0
    for term in reversed(terms):
        total = (total + term) * squared
    return 1 + total


class Intrinsics(NamedTuple):
    """A `Camera` without its pose. Equal ones hash alike, so a lens's photographs share caches."""

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int

    @classmethod
    def of(cls, camera: Camera) -> "Intrinsics":
        return cls(camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height)


@dataclass(frozen=True)
class Lens:
    """How a photograph was really taken."""

    intrinsics: Intrinsics
    distortion: Distortion

    def pixels(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Return where the photograph shows points of the plane z = 1."""
        fx, fy, cx, cy, _, _ = self.intrinsics
        x, y = self.distortion.apply(x, y)
        return fx * x + cx, fy * y + cy

    def size_for(self, pinhole: Intrinsics) -> tuple[int, int]:
        """Return the size at which the photograph is as fine, on its axis, as a pinhole's."""
        fx, fy, _, _, width, height = self.intrinsics
        return max(round(width * pinhole.fx / fx), 1), max(round(height * pinhole.fy / fy), 1)


@lru_cache(maxsize=256)
def pinhole_within(lens: Lens) -> Intrinsics:
    """Return a pinhole of the same focal lengths that sees as much as it can with no blank pixel.

    Its frame grows from the photograph's centre: on all sides, and then on each alone.
    """
    fx, fy, cx, cy, width, height = lens.intrinsics
    with np.errstate(all="ignore"):
        reach = lens.distortion.reach()

    def fits(frame: Array) -> bool:
        left, top, right, bottom = frame
        across, down = left + (right - left) * _BORDER, top + (bottom - top) * _BORDER
        x = np.concatenate([across, across, np.repeat([left, right], len(_BORDER))])
        y = np.concatenate([np.repeat([top, bottom], len(_BORDER)), down, down])
        if np.abs(frame).max() > WIDEST or np.hypot(x, y).max() > reach:
            return False
        u, v = lens.pixels(x, y)
        return bool(u.min() >= 0 and v.min() >= 0 and u.max() <= width and v.max() <= height)

    frame = np.tile([(width / 2 - cx) / fx, (height / 2 - cy) / fy], 2)
    outward = np.array([-width / fx, -height / fy, width / fx, height / fy])
    for growth in (outward, *np.diag(outward)):
        for halvings in range(max(width, height).bit_length() + 2):
            if fits(larger := frame + growth / 2**halvings):
                frame = larger
    left, top, right, bottom = (frame * (fx, fy, fx, fy)).tolist()
    if right - left < max(width / 8, 1) or bottom - top < max(height / 8, 1):
        raise InputError("The camera's distortion leaves next to nothing of the picture.")
    columns, rows = (min(math.floor(side), MAX_SIDE) for side in (right - left, bottom - top))
    return Intrinsics(
        fx, fy, (columns - left - right) / 2, (rows - top - bottom) / 2, columns, rows
    )


def undistort(pixels: Array, lens: Lens, pinhole: Intrinsics) -> Array:
    """Resample uint8 [height, width, channels], which is the photograph at `lens.size_for`."""
    corners, across, down = _sampling(lens, pinhole)
    stride = pixels.shape[1] + 1
    planes = []
    for plane in np.pad(pixels.transpose(2, 0, 1), ((0, 0), (0, 1), (0, 1)), "edge"):
        flat = plane.reshape(-1).astype(np.float32)
        a, b, c, d = (flat[offset:].take(corners) for offset in (0, 1, stride, stride + 1))
        a += (b - a) * across
        c += (d - c) * across
        planes.append((a + (c - a) * down + 0.5).astype(np.uint8))
    return np.stack(planes, axis=-1)


@lru_cache(maxsize=4)
def _sampling(lens: Lens, pinhole: Intrinsics) -> tuple[Array, Array, Array]:
    """Return, for each of the pinhole's pixels, the first of its four sources and two weights."""
    width, height = lens.size_for(pinhole)
    x = (np.arange(pinhole.width, dtype=np.float32) + 0.5 - pinhole.cx) / pinhole.fx
    y = (np.arange(pinhole.height, dtype=np.float32) + 0.5 - pinhole.cy) / pinhole.fy
    u, v = lens.pixels(x[None], y[:, None])
    across, columns = np.modf((u * (width / lens.intrinsics.width) - 0.5).clip(0, width - 1))
    down, rows = np.modf((v * (height / lens.intrinsics.height) - 0.5).clip(0, height - 1))
    return rows.astype(np.intp) * (width + 1) + columns.astype(np.intp), across, down
