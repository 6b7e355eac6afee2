"""Camera poses by COLMAP: features, matches, and then a reconstruction image by image."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import pycolmap

from fucina.device.host import usable_cores
from fucina.errors import InputError
from fucina.progress import progress
from fucina.splat.bearings import Bearings
from fucina.splat.camera import Camera
from fucina.splat.photos.capture import Capture
from fucina.splat.photos.pairing import choose_pairs
from fucina.splat.photos.placing import place

T = TypeVar("T")

_SEED = 0
_FEATURES = 4096
_FEATURE_SIDE = 1600
_MOST_EXTRACTORS = 8  # Each takes about half a gigabyte.
_PHONE_FOCAL_LENGTH = 0.9  # In long sides, where no EXIF says better.
_IMAGES_FOR_TWO_TERMS = 20  # Of distortion: fewer images of one camera do not determine them.


def solve(
    capture: Capture, groups: list[list[str]], scene: Path, scratch: Path, threads: int | None
) -> int:
    """Write `scene/sparse/0` for `scene/images`, and return how many of those were placed.

    The images of each group share a camera.
    """
    database, images, threads = scratch / "features.db", scene / "images", threads or usable_cores()
    with _quiet():
        _extract(database, images, groups, threads)
        _match(database, scratch / "pairs.txt", capture.is_video, threads)
        model = place(database, images, scratch, sum(map(len, groups)), threads)
        if model is None:
            raise InputError(
                f"The images of {capture.path} could not be placed. Walk around a still, textured "
                "subject, so that each overlaps the last by two thirds."
            )
        _level(model)
        (scene / "sparse" / "0").mkdir(parents=True)
        model.write(scene / "sparse" / "0")
    return model.num_reg_images()


def _extract(database: Path, images: Path, groups: list[list[str]], threads: int) -> None:
    pycolmap.Database.open(database).close()
    for names in groups:
        reader = pycolmap.ImageReaderOptions()
        reader.camera_model = "RADIAL" if len(names) >= _IMAGES_FOR_TWO_TERMS else "SIMPLE_RADIAL"
        reader.default_focal_length_factor = _PHONE_FOCAL_LENGTH
        pycolmap.import_images(database, images, pycolmap.CameraMode.SINGLE, names, reader)
    options = pycolmap.FeatureExtractionOptions()
    options.num_threads, options.max_image_size = min(threads, _MOST_EXTRACTORS), _FEATURE_SIDE
    options.sift.max_num_features = _FEATURES
    names = [name for group in groups for name in group]
    for batch in _batches("Finding features", names, 6 * options.num_threads):
        pycolmap.extract_features(database, images, batch, extraction_options=options)


def _match(database: Path, listing: Path, is_video: bool, threads: int) -> None:
    with pycolmap.Database.open(database) as features:
        images = sorted(features.read_all_images(), key=lambda image: image.name)
        pairs = choose_pairs(
            len(images), lambda i: features.read_descriptors(images[i].image_id).data, is_video
        )
    options, listed = pycolmap.FeatureMatchingOptions(), pycolmap.ImportedPairingOptions()
    options.num_threads, listed.match_list_path = threads, listing
    geometry = pycolmap.TwoViewGeometryOptions()
    geometry.ransac.random_seed = _SEED
    for batch in _batches("Matching images", pairs, 64 * threads):
        listing.write_text("".join(f"{images[a].name} {images[b].name}\n" for a, b in batch))
        pycolmap.match_image_pairs(database, options, listed, geometry)


def _level(model: pycolmap.Reconstruction) -> None:
    cameras = []
    for image in map(model.image, model.reg_image_ids()):
        lens, pose = model.camera(image.camera_id), image.cam_from_world().matrix()
        pose = np.vstack([pose, (0, 0, 0, 1)])
        cameras.append(
            Camera.from_matrices(pose, lens.calibration_matrix(), lens.width, lens.height)
        )
    points = np.reshape([point.xyz for point in model.points3D.values()], (-1, 3))
    model.transform(pycolmap.Sim3d(Bearings.of_cameras(cameras, points).levelling()[:3]))


def _batches(label: str, items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """COLMAP reports no progress within a call, so it gets its work in parts."""
    with progress(label, len(items)) as advance:
        for start in range(0, len(items), size):
            yield items[start : start + size]
            advance(size)


@contextmanager
def _quiet() -> Iterator[None]:
    usual, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
    try:
        yield
    finally:
        pycolmap.logging.minloglevel = usual
