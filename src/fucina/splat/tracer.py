"""A small scene that needs no download: spheres on a chequered disc, by a ray tracer.

It shares no code with the rasteriser, and is written in Blender's conventions, so that training on
it also proves the reader's.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fucina.device.buffer import Array
from fucina.progress import progress
from fucina.splat.scenes.images import write_png
from fucina.storage import atomic_write


class _Sphere(NamedTuple):
    x: float
    y: float
    radius: float
    colour: tuple[float, float, float]
    stripes: float = 0


_SPHERES = (
    _Sphere(-0.25, 0.2, 0.45, (0.85, 0.25, 0.08), stripes=24),
    _Sphere(0.5, -0.25, 0.3, (0.1, 0.35, 0.8)),
    _Sphere(-0.2, -0.62, 0.2, (0.95, 0.7, 0.1)),
    _Sphere(0.45, 0.6, 0.17, (0.15, 0.6, 0.3), stripes=45),
)
_DISC_RADIUS = 1.15
_SUN = np.array([0.36, -0.48, 0.8], np.float32)
_FIELD_OF_VIEW = 0.68
_SAMPLES = 2  # Along each side of a pixel.


def write_scene(folder: Path, side: int = 256, views: tuple[int, int] = (48, 6)) -> None:
    """Write so many training and test views."""
    with progress("Tracing the scene", sum(views)) as advance:
        for split, count, phase in zip(("train", "test"), views, (0.0, 1.0), strict=True):
            frames = []
            for index in range(count):
                # A golden-angle spiral covers the dome evenly.
                pose = _looking_in(phase + 2.39996 * index, 0.2 + 0.7 * (index + 0.5) / count)
                name = f"{split}/{index:02}.png"
                write_png(folder / name, _photograph(pose, side))
                frames.append({"file_path": name, "transform_matrix": pose.tolist()})
                advance(1)
            with atomic_write(folder / f"transforms_{split}.json") as file:
                file.write(
                    json.dumps({"camera_angle_x": _FIELD_OF_VIEW, "frames": frames}).encode()
                )


def _looking_in(azimuth: float, height: float) -> Array:
    """Return camera to world: x right, y up, z backward, in a world whose z is up."""
    level = np.sqrt(1 - height**2)
    back = np.array([level * np.cos(azimuth), level * np.sin(azimuth), height])
    right = np.array([-np.sin(azimuth), np.cos(azimuth), 0])
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(back, right), back, 3.7 * back + (0, 0, 0.15)])
    return pose


def _photograph(pose: Array, side: int) -> Array:
    """Return uint8 [side, side, 4]."""
    fine = side * _SAMPLES
    across = np.tan(_FIELD_OF_VIEW / 2) * (2 * (np.arange(fine) + 0.5) / fine - 1)
    x, y = np.meshgrid(across, -across)
    rays = np.column_stack([x.ravel(), y.ravel(), -np.ones(x.size)]) @ pose[:3, :3].T
    rays = (rays / np.sqrt(_dot(rays, rays))[:, None]).astype(np.float32)
    samples = _trace(pose[:3, 3].astype(np.float32), rays)
    rgba = samples.reshape(side, _SAMPLES, side, _SAMPLES, 4).mean(axis=(1, 3))
    rgba[..., :3] /= np.maximum(rgba[..., 3:], 1e-6)
    pixels: Array = np.rint(255 * rgba).astype(np.uint8)
    return pixels


def _trace(eye: Array, rays: Array) -> Array:
    """Return the premultiplied colour and the alpha of each ray."""
    to_floor = -eye[2] / np.minimum(rays[:, 2], -1e-6)
    on_disc = np.hypot(*(eye + to_floor[:, None] * rays)[:, :2].T) < _DISC_RADIUS
    distances = np.array(
        [*(_reach(s, eye, rays) for s in _SPHERES), np.where(on_disc, to_floor, np.inf)]
    )
    hits = np.flatnonzero(distances.min(axis=0) < np.inf)
    nearest, seen = distances[:, hits].argmin(axis=0), rays[hits]
    points = eye + distances[nearest, hits, None] * seen

    normals = np.tile(np.array([0, 0, 1], np.float32), (len(hits), 1))
    is_dark = np.floor(points[:, :2] * 4).sum(axis=1, keepdims=True) % 2 == 0
    albedo = np.where(is_dark, (0.16, 0.17, 0.2), (0.8, 0.76, 0.68))
    for index, sphere in enumerate(_SPHERES):
        own = nearest == index
        normals[own] = (points[own] - _centre(sphere)) / sphere.radius
        is_stripe = np.sin(sphere.stripes * (points[own, 2:] + 0.4 * points[own, :1])) > 0.5
        albedo[own] = np.where(is_stripe, 0.9, sphere.colour)

    lifted = points + 1e-3 * normals
    is_lit = np.all([_reach(sphere, lifted, _SUN) == np.inf for sphere in _SPHERES], axis=0)
    facing = np.maximum(normals @ _SUN, 0)
    glint = np.maximum(2 * facing * -_dot(normals, seen) + seen @ _SUN, 0) ** 12
    light = albedo * (0.2 + 0.08 * normals[:, 2] + 0.72 * is_lit * facing)[:, None]
    light += (0.3 * is_lit * (nearest < len(_SPHERES)) * glint)[:, None]
    rgba = np.zeros((len(rays), 4), np.float32)
    rgba[hits, :3], rgba[hits, 3] = light.clip(0, 1) ** (1 / 2.2), 1
    return rgba


def _reach(sphere: _Sphere, origins: Array, rays: Array) -> Array:
    """Return how far each ray goes before it enters the sphere: infinity if it never does."""
    offsets = _centre(sphere) - origins
    along = _dot(offsets, rays)
    half_chords = along**2 - _dot(offsets, offsets) + sphere.radius**2
    distances = along - np.sqrt(np.maximum(half_chords, 0))
    return np.where((half_chords > 0) & (distances > 0), distances, np.inf)


def _centre(sphere: _Sphere) -> Array:
    return np.array([sphere.x, sphere.y, sphere.radius], np.float32)


def _dot(a: Array, b: Array) -> Array:
    products: Array = np.einsum("...i,...i->...", a, b)
    return products
