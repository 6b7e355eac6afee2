"""COLMAP's sparse models, binary and text."""

import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import FormatError, InputError, StorageError, UnsupportedError
from fucina.progress import log
from fucina.splat.camera import Camera
from fucina.splat.scenes.images import Photo, PhotoFinder
from fucina.splat.scenes.lens import Distortion
from fucina.splat.scenes.scene import Points, Scene

T = TypeVar("T")

_MODELS = {  # In the order of their ids, with their parameters. Here d1 to d3 divide.
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 d1 d2 d3",
    "FOV": "fx fy cx cy omega",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 s1 s2",
    "RAD_TAN_THIN_PRISM_FISHEYE": "fx fy cx cy k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3",
    "SIMPLE_DIVISION": "f cx cy k",
    "DIVISION": "fx fy cx cy k",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": "fx fy cx cy alpha beta",
    "EQUIRECTANGULAR": "w h",
}
_UNREAD = (
    "FOV",
    "RAD_TAN_THIN_PRISM_FISHEYE",
    "SIMPLE_DIVISION",
    "DIVISION",
    "EUCM",
    "EQUIRECTANGULAR",
)
_IMAGE_FOLDERS = ("images", "images_2", "images_4", "images_8")
_LISTED = re.compile(r"^# Number of \w+: (\d+)", re.MULTILINE)


class Calibration(NamedTuple):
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
    holders = [place for place in places if place.absolute().name == "sparse"]
    places += [model for sparse in holders for model in sorted(sparse.glob("*"))]
    return [place for place in places if _file(place, "cameras") and _file(place, "images")]


def read_colmap(folder: Path, models: Sequence[Path], finder: PhotoFinder) -> Scene:
    """Read the model that places the most images."""
    placed = {model: _read(model, "images", _binary_shots, _text_shots) for model in models}
    model = max(models, key=lambda model: len(placed[model]))
    if len(models) > 1:
        log.info("Using %s, the largest of %d COLMAP models.", model, len(models))
    lenses = dict(_read(model, "cameras", _binary_lenses, _text_lenses))
    photos = _photo_folder(folder, model, placed[model], finder)
    masks = finder.locate((photos.parent if photos else folder) / "masks")
    views = []
    for shot in sorted(placed[model]):
        try:
            camera, distortion = _camera(model, shot, lenses)
            if photo := finder.find(photos or folder, shot.name):
                views.append(photo.view(camera, distortion, _mask(finder, masks, shot.name)))
        except InputError as error:
            raise FormatError(f"{_file(model, 'images')}, image {shot.name!r}: {error}") from error
    table = np.reshape(_read(model, "points3D", _binary_points, _text_points), (-1, 6))
    return Scene(folder, {"train": views}, Points(table[:, :3], table[:, 3:] / 255))


def _photo_folder(
    folder: Path, model: Path, shots: Sequence[Shot], finder: PhotoFinder
) -> Path | None:
    """Return the first of the usual folders that holds any of the photographs."""
    roots = folder, *model.absolute().parents[:2]
    places = filter(None, (finder.locate(root / name) for root in roots for name in _IMAGE_FOLDERS))
    return next((p for p in places if any(finder.look_for(p, shot.name) for shot in shots)), None)


def _mask(finder: PhotoFinder, masks: Path | None, name: str) -> Photo | None:
    """COLMAP names the mask of `a.jpg` `a.jpg.png`; other tools name it `a.png` or `a.jpg`."""
    if masks is None:
        return None
    return finder.look_for(masks, name) or finder.look_for(masks, name.rpartition(".")[0] or name)


def _camera(folder: Path, shot: Shot, lenses: dict[int, Calibration]) -> tuple[Camera, Distortion]:
    if shot.lens_id not in lenses:
        raise InputError(f"There is no camera {shot.lens_id}.")
    model, width, height, parameters = lenses[shot.lens_id]
    if model not in _MODELS or model in _UNREAD:
        raise UnsupportedError(
            f"{_file(folder, 'cameras')} has a camera of the model {model!r}, which is not read. "
            "Run `colmap image_undistorter`, and use the folder that it writes."
        )
    names = _MODELS[model].split()
    if len(parameters) != len(names):
        raise InputError(f"A {model} camera has {len(names)} parameters.")
    named = dict(zip(names, parameters, strict=True))
    fx, fy = (named.get("f", named.get(name, 0)) for name in ("fx", "fy"))
    distortion = Distortion(
        fisheye="FISHEYE" in model,
        radial=tuple(named[name] for name in names if name.startswith("k")),
        divisor=tuple(named[name] for name in names if name.startswith("d")),
        tangential=(named.get("p1", 0), named.get("p2", 0)),
        prism=(named.get("s1", 0), named.get("s2", 0)),
    )
    pose = _pose_matrix(shot.pose)
    return Camera(pose, fx, fy, named["cx"], named["cy"], width, height), distortion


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
        if file.suffix == ".bin":
            return list(from_binary(_Bytes(file.read_bytes())))
        return _parse(file.read_text("utf-8-sig", "surrogateescape"), from_text)
    except OSError as error:
        raise StorageError(f"Could not read {file}: {error.strerror}.") from error
    except (struct.error, ValueError) as error:
        raise FormatError(f"{file} is cut off or damaged: {error}.") from error


def _parse(text: str, from_text: Callable[[Iterator[str]], Iterator[T]]) -> list[T]:
    """People delete records and leave their count, so only an unended last line makes it a cut."""
    lines = map(str.strip, text.split("\n"))
    records = list(from_text(line for line in lines if not line.startswith("#")))
    listed = None if text.endswith("\n") else _LISTED.search(text)
    if listed and len(records) < int(listed[1]):
        raise ValueError(f"it ends after {len(records):,} of its {int(listed[1]):,} records")
    return records


def _binary_lenses(data: _Bytes) -> Iterator[tuple[int, Calibration]]:
    for _ in data.records(least_bytes=24):
        lens_id, model_id, width, height = data.take("<IIQQ")
        if model_id >= len(_MODELS):
            raise ValueError(f"camera model {model_id} is unknown")
        model, names = list(_MODELS.items())[model_id]
        yield lens_id, Calibration(model, width, height, data.take(f"<{len(names.split())}d"))


def _binary_shots(data: _Bytes) -> Iterator[Shot]:
    for _ in data.records(least_bytes=73):
        _, *pose, lens_id = data.take("<I7dI")
        yield Shot(data.name(), lens_id, pose)
        data.skip_records(24)  # Its keypoints.


def _binary_points(data: _Bytes) -> Iterator[Sequence[float]]:
    for _ in data.records(least_bytes=51):
        yield data.take("<8x3d3B8x")
        data.skip_records(8)  # Its track.


def _text_lenses(lines: Iterator[str]) -> Iterator[tuple[int, Calibration]]:
    for line in filter(None, lines):
        lens_id, model, width, height, *parameters = line.split()
        yield int(lens_id), Calibration(model, int(width), int(height), [*map(float, parameters)])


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
