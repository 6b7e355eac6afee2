"""Blender's `transforms_train.json` and its siblings, and the `transforms.json` of other tools."""

import json
import math
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fucina.errors import FormatError, InputError, StorageError, UnsupportedError
from fucina.progress import log
from fucina.splat.arguments import as_floats
from fucina.splat.camera import Camera, require_pose
from fucina.splat.formats.ply import read_point_cloud
from fucina.splat.scenes.images import Photo, PhotoFinder
from fucina.splat.scenes.lens import Distortion
from fucina.splat.scenes.scene import SPLITS, Points, Scene, View

MAX_JSON_BYTES = 256 << 20

_PERSPECTIVE = ("PINHOLE", "SIMPLE_PINHOLE", "OPENCV", "SIMPLE_RADIAL", "RADIAL", "FULL_OPENCV")
_FISHEYE = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE")
_DISTORTION = ("k1", "k2", "k3", "k4", "p1", "p2")  # In the order of "distortion_params".
_FROM_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])  # These files have y up and z backward.


def find_transforms(path: Path) -> dict[str, Path]:
    """Return the file of each split, for a folder or for one such file."""
    if path.is_file() and path.name != "transforms_train.json":
        return {"train": path} if path.suffix.lower() == ".json" else {}
    folder = path.parent if path.is_file() else path
    files = {split: folder / f"transforms_{split}.json" for split in SPLITS}
    if not files["train"].is_file():
        files["train"] = folder / "transforms.json"
    return {split: file for split, file in files.items() if file.is_file()}


def read_transforms(path: Path, files: Mapping[str, Path], finder: PhotoFinder) -> Scene:
    splits: dict[str, list[View]] = {}
    points = Points()
    for split, file in files.items():
        document = _read_json(file)
        views = _read_views(file, document, finder)
        listed = {name: _listed(file, document, name, views) for name in SPLITS}
        taken = {view for members in listed.values() for view in members}
        splits[split] = [view for view in views.values() if view not in taken]
        splits |= {name: members for name, members in listed.items() if members}
        if split == "train" and (cloud := document.get("ply_file_path")):
            points = _read_points(file.parent / _as_path(cloud))
    return Scene(path, splits, points)


def _listed(
    file: Path, document: dict[str, Any], split: str, views: dict[PurePath, View]
) -> list[View]:
    """Return the views that nerfstudio's `train_filenames` or a sibling of it names."""
    names = document.get(f"{split}_filenames")
    paths = [_as_path(name) for name in names] if isinstance(names, list) else []
    if unmatched := sum(path not in views for path in paths):
        log.warning("%s: %d of %s_filenames match no frame with an image.", file, unmatched, split)
    return [views[path] for path in paths if path in views]


def _as_path(name: object) -> PurePath:
    return PurePath(str(name).replace("\\", "/"))


def _read_json(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_JSON_BYTES:
            raise FormatError(f"{file} is larger than {MAX_JSON_BYTES >> 20} MiB.")
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise StorageError(f"Could not read {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
        raise FormatError(f'{file} has no list of "frames".')
    return document


def _read_views(file: Path, document: dict[str, Any], finder: PhotoFinder) -> dict[PurePath, View]:
    views = {}
    for index, frame in enumerate(document["frames"]):
        if not isinstance(frame, dict) or not isinstance(name := frame.get("file_path"), str):
            raise FormatError(f'{file}: frame {index} has no "file_path".')
        settings = ChainMap(frame, document)
        try:
            distortion = _distortion(file, settings)
            if photo := finder.find(file.parent, name):
                mask = _mask(file, frame, finder)
                views[_as_path(name)] = photo.view(_camera(settings, photo), distortion, mask)
        except InputError as error:
            raise FormatError(f"{file}, frame {name!r}: {error}") from error
    paths = [_as_path(frame["file_path"]) for frame in document["frames"]]
    if repeats := len(paths) - len(set(paths)):
        log.warning("%s: %d frames repeat a file_path; the last of each is used.", file, repeats)
    return views


def _mask(file: Path, frame: Mapping[str, Any], finder: PhotoFinder) -> Photo | None:
    if not (name := frame.get("mask_path")):
        return None
    if (mask := finder.look_for(file.parent, str(name))) is None:
        raise InputError(f"Its mask, {name!r}, is missing.")
    return mask


def _distortion(file: Path, settings: Mapping[str, Any]) -> Distortion:
    """nerfstudio names the camera's model, and instant-ngp has a flag for each."""
    flagged = [flag for flag in ("latlong", "equirectangular", "ftheta_p0") if settings.get(flag)]
    usual = "OPENCV_FISHEYE" if settings.get("is_fisheye") else "OPENCV"
    model = flagged[0] if flagged else settings.get("camera_model") or usual
    if model not in (*_PERSPECTIVE, *_FISHEYE):
        raise UnsupportedError(
            f"{file} has a camera of the model {model!r}, which is not read. "
            "Turn the images into perspective ones first."
        )
    terms = [_number(settings, name) or 0.0 for name in _DISTORTION]
    if listed := settings.get("distortion_params"):
        terms = as_floats('"distortion_params"', listed, np.float64).reshape(-1).tolist()
        if len(terms) != len(_DISTORTION) and any(terms):
            raise InputError(f'"distortion_params" must list {", ".join(_DISTORTION)}.')
    k1, k2, k3, k4, p1, p2 = terms if any(terms) else [0.0] * len(_DISTORTION)
    if model == "FULL_OPENCV":
        divisor = (k4, *(_number(settings, name) or 0.0 for name in ("k5", "k6")))
        return Distortion(False, (k1, k2, k3), divisor, (p1, p2))
    return Distortion(model in _FISHEYE, (k1, k2, k3, k4), tangential=(p1, p2))


def _camera(settings: ChainMap[str, Any], photo: Photo) -> Camera:
    width = round(_number(settings, "w") or photo.width)
    height = round(_number(settings, "h") or photo.height)
    fx, fy = _focal_length(settings, "x", width), _focal_length(settings, "y", height)
    if fx is None and fy is None:
        raise InputError('It has neither "fl_x" nor "camera_angle_x".')
    cx, cy = _number(settings, "cx"), _number(settings, "cy")
    pose = as_floats('"transform_matrix"', settings.get("transform_matrix"), np.float64)
    if pose.shape == (3, 4):
        pose = np.vstack([pose, (0, 0, 0, 1)])
    require_pose(pose)
    return Camera(
        np.linalg.inv(pose @ _FROM_OPENGL),
        fx or fy or 0,
        fy or fx or 0,
        width / 2 if cx is None else cx,
        height / 2 if cy is None else cy,
        width,
        height,
    )


def _focal_length(settings: ChainMap[str, Any], axis: str, side: int) -> float | None:
    """The frame is asked for a length and then an angle, before the file is asked for either."""
    for scope in settings.maps:
        if length := _number(scope, f"fl_{axis}"):
            return length
        if angle := _number(scope, f"camera_angle_{axis}"):
            if not 1e-6 < angle < math.pi:
                raise InputError(f'"camera_angle_{axis}" must be in radians, under π, not {angle}.')
            return side / 2 / math.tan(angle / 2)
    return None


def _number(settings: Mapping[str, Any], name: str) -> float | None:
    value = settings.get(name)
    if value is not None and not (isinstance(value, int | float) and abs(value) < 1e30):
        raise InputError(f'"{name}" must be a finite number.')
    return value


def _read_points(cloud: Path) -> Points:
    if cloud.is_file():
        return Points(*read_point_cloud(cloud))
    log.warning("The point cloud %s is missing, so training would start at random.", cloud)
    return Points()
