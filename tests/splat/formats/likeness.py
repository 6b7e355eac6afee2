"""Splats to write, and how far apart two readings of them are."""

import numpy as np

from fucina.splat import Splats
from fucina.splat.kernels import reference

COMPACT = ("compressed.ply", "splat", "spz", "sog")

# Half of a step of each format's codes, or a little more, for the splats below.
PRECISION = {
    "ply": {"means": 0, "scales": 0, "axes": 1e-6, "alphas": 0, "colours": 0, "rest": 0},
    "compressed.ply": {"means": 2e-3, "scales": 2e-3, "axes": 6e-3, "colours": 6e-3, "rest": 0.016},
    "splat": {"means": 0, "scales": 1e-6, "axes": 0.025, "colours": 7e-3},
    "spz": {"means": 1.3e-4, "scales": 0.032, "axes": 6e-3, "colours": 0.014, "rest": 0.016},
    "sog": {"means": 6e-5, "scales": 0.012, "axes": 0.025, "colours": 0.012, "rest": 6e-3},
}


def make_splats(count=600, harmonics=16):
    random = np.random.default_rng(0)
    sh = random.uniform(-0.7, 0.7, (count, harmonics, 3))
    sh[:, :1] *= 2
    return Splats(
        random.uniform(-2, 2, (count, 3)),
        random.uniform(-6, -2, (count, 3)),
        random.normal(size=(count, 4)),
        random.uniform(-4, 4, count),
        sh,
    )


def matched(splats, others):
    """Return, of `others`, the nearest to each splat. Formats may reorder them."""
    gaps = (np.square(others.means - mean).sum(axis=1) for mean in splats.means)
    return others.select(np.array([gap.argmin() for gap in gaps]))


def features(splats):
    return {
        "means": splats.means,
        "scales": splats.scales,
        "axes": reference.rotations(splats.quats.astype(float)),
        "alphas": 0.5 + np.tanh(splats.opacities / 2) / 2,
        "colours": splats.sh[:, 0],
        "rest": splats.sh[:, 1:],
    }


def assert_near(splats, others, precision):
    ours, theirs = features(splats), features(matched(splats, others))
    for name, tolerance in ({"alphas": 2e-3} | precision).items():
        np.testing.assert_allclose(theirs[name], ours[name], rtol=0, atol=tolerance, err_msg=name)
