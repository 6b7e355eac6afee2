"""Places matched images, again and again until two attempts put the cameras in the same places.

A reconstruction can go wrong without an error: every image is placed, and all wrongly. A wide lens
needs its distortion fitted from the start, but the first few images can give an absurd one. So
every other attempt fits it only at the end.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap

from fucina.device.buffer import Array, ceil_div
from fucina.progress import log, progress
from fucina.splat.photos.capture import LEAST_PHOTOS

_MOST_ATTEMPTS = 6
_MOST_COMPARED = 200
_AGREEMENT = 0.04
"""Of the mean distance between cameras. Sound attempts differ by under 0.01, wrong ones by 0.2."""


@dataclass(frozen=True)
class _Placement:
    model: pycolmap.Reconstruction
    has_distortion: bool

    def merit(self) -> int:
        return self.model.compute_num_observations()

    def agrees_with(self, other: "_Placement") -> bool:
        """Whether the other has most of these images, at the same distances from each other."""
        own = set(self.model.reg_image_ids())
        common = sorted(own.intersection(other.model.reg_image_ids()))
        if len(common) < max(LEAST_PHOTOS, len(own) / 2):
            return False
        compared = common[:: ceil_div(len(common), _MOST_COMPARED)]
        difference = np.abs(self._distances(compared) - other._distances(compared))
        return bool(difference.mean() < _AGREEMENT)

    def _distances(self, images: list[int]) -> Array:
        eyes = np.array([self.model.image(image).projection_center() for image in images])
        distances: Array = np.linalg.norm(eyes[:, None] - eyes, axis=2)
        return distances / (distances.mean() or 1)


def place(
    database: Path, images: Path, scratch: Path, count: int, threads: int
) -> pycolmap.Reconstruction | None:
    """Return the reconstruction that explains most features, if any has enough images."""
    placements: list[_Placement] = []
    for attempt in range(_MOST_ATTEMPTS):
        options = _options(threads, seed=attempt // 2, fit_distortion=attempt % 2 == 1)
        with progress("Placing them again" if attempt else "Placing images", count) as advance:
            found = pycolmap.incremental_mapping(
                database,
                images,
                scratch / "models",
                options,
                initial_image_pair_callback=partial(advance, 2),
                next_image_callback=partial(advance, 1),
            )
        models = [model for model in found.values() if model.num_reg_images() >= LEAST_PHOTOS]
        if models:
            largest = max(models, key=pycolmap.Reconstruction.compute_num_observations)
            placements.append(_Placement(largest, options.ba_refine_extra_params))
            best, *others = sorted(placements, key=_Placement.merit, reverse=True)
            if any(map(best.agrees_with, others)):
                return _finished(best, threads)
    if not placements:
        return None
    log.warning(
        "No two of %d attempts placed the images alike, so the poses may be wrong. If the subject "
        "comes out smeared, capture it again with more overlap.",
        _MOST_ATTEMPTS,
    )
    return _finished(best, threads)


def _options(threads: int, seed: int, fit_distortion: bool) -> pycolmap.IncrementalPipelineOptions:
    options = pycolmap.IncrementalPipelineOptions()
    options.num_threads, options.random_seed, options.min_model_size = threads, seed, LEAST_PHOTOS
    options.ba_refine_extra_params = fit_distortion
    # Adjusting everything less often and less finely saves most of the time, and little else.
    options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.4
    options.ba_global_function_tolerance = options.ba_local_function_tolerance = 1e-5
    options.ba_local_max_refinements, options.ba_global_max_refinements = 1, 2
    return options


def _finished(placement: _Placement, threads: int) -> pycolmap.Reconstruction:
    """Fit the distortion if that is still to do."""
    model = placement.model
    if not placement.has_distortion:
        everything = pycolmap.BundleAdjustmentConfig()
        for image in model.reg_image_ids():
            everything.add_image(image)
        everything.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
        options = _options(threads, seed=0, fit_distortion=True).get_global_bundle_adjustment()
        # `pycolmap.bundle_adjustment` would switch COLMAP's log back on.
        pycolmap.create_default_bundle_adjuster(options, everything, model).solve()
    return model
