"""COLMAP's sparse models, binary and text."""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import FormatError, InputError, StorageError, UnsupportedError
from fucina.progress import log
from fucina.splat.camera import Camera
from fucina.splat.scenes.images import PhotoFinder
from fucina.splat.scenes.scene import Points, Scene

T = TypeVar("T")


class _Model(NamedTuple):
    name: str
    parameters: int
    focal_lengths: int = 0
    """They come first, then the principal point, then distortion. 0: never a pinhole."""


_MODELS = (  # In the order of their ids.
    _Model("SIMPLE_PINHOLE", 3, 1),
    _Model("PINHOLE", 4, 2),
    _Model("SIMPLE_RADIAL", 4, 1),
    _Model("RADIAL", 5, 1),
    _Model("OPENCV", 8, 2),
    _Model("OPENCV_FISHEYE", 8),
    _Model("FULL_OPENCV", 12, 2),
    _Model("FOV", 5),
    _Model("SIMPLE_RADIAL_FISHEYE", 4),
    _Model("RADIAL_FISHEYE", 5),
    _Model("THIN_PRISM_FISHEYE", 12),
    _Model("RAD_TAN_THIN_PRISM_FISHEYE", 16),
)


class Lens(NamedTuple):
    model: str
    width: int
    height: int
    parameters: Sequence[float]


class Shot(NamedTuple):
    name: str
    lens_id: int
    pose: Sequence[float]
    """World to camera: a quaternion with w first, then a translation."""


def find_models(folder: Path) -> list[Path]:
    places = [folder, folder / "sparse", folder / "colmap" / "sparse"]
    places += [model for sparse in places[1:] for model in sorted(sparse.glob("*"))]
    return [place for place in places if _file(place, "cameras") and _file(place, "images")]


def read_colmap(folder: Path, models: Sequence[Path], finder: PhotoFinder) -> Scene:
    """Read the model that places the most images."""
    placed = {model: _read(model, "images", _binary_shots, _text_shots) for model in models}
    model = max(models, key=lambda model: len(placed[model]))
    if len(models) > 1:
        log.info("Using %s, the largest of %d COLMAP models.", model, len(models))
    lenses = dict(_read(model, "cameras", _binary_lenses, _text_lenses))
    photos = next(
        (p / "images" for p in (folder, *model.parents[:2]) if (p / "images").is_dir()), folder
    )
    views = []
    for shot in sorted(placed[model]):
        try:
            camera = _camera(model, shot, lenses)
        except InputError as error:
            raise FormatError(f"{model}, image {shot.name!r}: {error}") from error
        if photo := finder.find(photos, shot.name):
            views.append(photo.view(camera))
    table = np.reshape(_read(model, "points3D", _binary_points, _text_points), (-1, 6))
    return Scene(folder, {"train": views}, Points(table[:, :3], table[:, 3:] / 255))


def _camera(folder: Path, shot: Shot, lenses: dict[int, Lens]) -> Camera:
    if shot.lens_id not in lenses:
        raise InputError(f"There is no camera {shot.lens_id}.")
    lens = lenses[shot.lens_id]
    model = next((model for model in _MODELS if model.name == lens.model), _Model("", 0))
    focals = model.focal_lengths
    if not focals or any(lens.parameters[focals + 2 :]):
        raise UnsupportedError(
            f"{folder} has a distorted camera ({lens.model!r}), and only pinhole cameras are read. "
            "Run `colmap image_undistorter`, and use the folder that it writes."
        )
    if len(lens.parameters) != model.parameters:
        raise InputError(f"A {model.name} camera has {model.parameters} parameters.")
    fx, fy, cx, cy = lens.parameters[0], *lens.parameters[focals - 1 : focals + 2]
    return Camera(_pose_matrix(shot.pose), fx, fy, cx, cy, lens.width, lens.height)


def _pose_matrix(pose: Sequence[float]) -> Array:
    w, x, y, z = pose[:4]
    length_squared = w * w + x * x + y * y + z * z
    if not 1e-12 < length_squared < 1e12:
        raise InputError("The pose is singular or not finite.")
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(4)
    matrix[:3, :3] += 2 * (w * cross + cross @ cross) / length_squared
    matrix[:3, 3] = pose[4:]
    return matrix


def _file(model: Path, stem: str) -> Path | None:
    files = (model / f"{stem}{suffix}" for suffix in (".bin", ".txt"))
    return next((file for file in files if file.is_file()), None)


class _Bytes:
    """Reads on from where it stopped. Passing the end is a `struct.error` or a `ValueError`."""

    def __init__(self, content: bytes) -> None:
        self._content, self._offset = content, 0

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self._content, self._offset)
        self._offset += struct.calcsize(layout)
        return values

    def records(self, least_bytes: int) -> range:
        """Take a count of records that are at least this long."""
        (count,) = self.take("<Q")
        if count * least_bytes > len(self._content) - self._offset:
            raise ValueError(f"it cannot hold the {count:,} records that it lists")
        return range(count)

    def skip_records(self, size: int) -> None:
        count = len(self.records(size))
        self._offset += count * size

    def name(self) -> str:
        start, self._offset = self._offset, self._content.index(b"\0", self._offset) + 1
        return os.fsdecode(self._content[start : self._offset - 1])


def _read(
    model: Path,
    stem: str,
    from_binary: Callable[[_Bytes], Iterator[T]],
    from_text: Callable[[Iterator[str]], Iterator[T]],
) -> list[T]:
    if (file := _file(model, stem)) is None:
        return []
    try:
        content = file.read_bytes()
        if file.suffix == ".bin":
            return list(from_binary(_Bytes(content)))
        lines = map(str.strip, content.decode("utf-8-sig", "surrogateescape").split("\n"))
        return list(from_text(line for line in lines if not line.startswith("#")))
    except OSError as error:
        raise StorageError(f"Could not read {file}: {error.strerror}.") from error
    except (struct.error, ValueError) as error:
        raise FormatError(f"{file} is cut off or damaged: {error}.") from error


def _binary_lenses(data: _Bytes) -> Iterator[tuple[int, Lens]]:
    for _ in data.records(24):
        lens_id, model_id, width, height = data.take("<IIQQ")
        if model_id >= len(_MODELS):
            raise ValueError(f"camera model {model_id} is unknown")
        model = _MODELS[model_id]
        yield lens_id, Lens(model.name, width, height, data.take(f"<{model.parameters}d"))


def _binary_shots(data: _Bytes) -> Iterator[Shot]:
    for _ in data.records(73):
        _, *pose, lens_id = data.take("<I7dI")
        yield Shot(data.name(), lens_id, pose)
        data.skip_records(24)  # Its keypoints.


def _binary_points(data: _Bytes) -> Iterator[Sequence[float]]:
    for _ in data.records(51):
        yield data.take("<8x3d3B8x")
        data.skip_records(8)  # Its track.


def _text_lenses(lines: Iterator[str]) -> Iterator[tuple[int, Lens]]:
    for line in filter(None, lines):
        lens_id, model, width, height, *parameters = line.split()
        yield int(lens_id), Lens(model, int(width), int(height), [*map(float, parameters)])


def _text_shots(lines: Iterator[str]) -> Iterator[Shot]:
    for line in filter(None, lines):
        _, qw, qx, qy, qz, x, y, z, lens_id, name = line.split(maxsplit=9)
        yield Shot(name, int(lens_id), [*map(float, (qw, qx, qy, qz, x, y, z))])
        keypoints = next(lines, "").split()  # Triples that end in a point's id; perhaps none.
        if len(keypoints) % 3 or (keypoints and not keypoints[-1].lstrip("-").isdigit()):
            raise ValueError(f"no line of keypoints follows the image {name!r}")


def _text_points(lines: Iterator[str]) -> Iterator[Sequence[float]]:
    for line in filter(None, lines):
        _, x, y, z, red, green, blue, *_ = line.split(maxsplit=7)
        yield [*map(float, (x, y, z, red, green, blue))]
