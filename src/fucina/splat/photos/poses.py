"""Camera poses by COLMAP: features, matches, and then a reconstruction image by image."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pycolmap

from fucina.device.host import usable_cores
from fucina.errors import InputError
from fucina.progress import progress
from fucina.splat.bearings import Bearings
from fucina.splat.camera import Camera
from fucina.splat.photos.capture import LEAST_PHOTOS, Capture
from fucina.splat.photos.pairing import choose_pairs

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
        model = _place(database, images, scratch, sum(map(len, groups)), threads)
        if model.num_reg_images() < LEAST_PHOTOS:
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


def _place(
    database: Path, images: Path, scratch: Path, count: int, threads: int
) -> pycolmap.Reconstruction:
    """Return the reconstruction that explains most features, which may be empty.

    A wide lens needs its distortion fitted from the start. But the first few images can give an
    absurd one, and then the others fit nowhere, or all in the wrong places. So there are two
    attempts, of which one fits it only at the end.
    """
    options = pycolmap.IncrementalPipelineOptions()
    options.num_threads, options.random_seed, options.min_model_size = threads, _SEED, LEAST_PHOTOS
    # Adjusting everything less often and less finely saves most of the time, and little else.
    options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.4
    options.ba_global_function_tolerance = options.ba_local_function_tolerance = 1e-5
    options.ba_local_max_refinements, options.ba_global_max_refinements = 1, 2

    adjustment, models = options.get_global_bundle_adjustment(), []
    for label, from_start in (("Placing images", False), ("Placing them another way", True)):
        options.ba_refine_extra_params = from_start
        with progress(label, count) as advance:
            found = pycolmap.incremental_mapping(
                database,
                images,
                scratch / "models",
                options,
                initial_image_pair_callback=partial(advance, 2),
                next_image_callback=partial(advance, 1),
            )
        models += [(model, from_start) for model in found.values()]
    if not models:
        return pycolmap.Reconstruction()
    best, is_fitted = max(models, key=lambda each: _merit(each[0]))
    if not is_fitted:
        _adjust(best, adjustment)
    return best


def _merit(model: pycolmap.Reconstruction) -> tuple[bool, int]:
    return model.num_reg_images() >= LEAST_PHOTOS, model.compute_num_observations()


def _adjust(model: pycolmap.Reconstruction, options: pycolmap.BundleAdjustmentOptions) -> None:
    """`pycolmap.bundle_adjustment` would switch COLMAP's log back on."""
    everything = pycolmap.BundleAdjustmentConfig()
    for image in model.reg_image_ids():
        everything.add_image(image)
    everything.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    pycolmap.create_default_bundle_adjuster(options, everything, model).solve()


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
