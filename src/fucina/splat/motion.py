"""Turn, shift and mirror splats, so that they look the same from a camera that moves with them."""

from dataclasses import replace

import numpy as np

from fucina.device.buffer import Array
from fucina.splat.kernels.reference import harmonics
from fucina.splat.splats import Splats, unit_vectors

# The rows of `sh` for degrees 1 to 3. A rotation mixes the harmonics of each degree alone.
_DEGREES = (slice(1, 4), slice(4, 9), slice(9, 16))


def moved(splats: Splats, motion: Array) -> Splats:
    """Return the splats after a rotation and a translation, given as [4, 4]."""
    rotation, translation = motion[:3, :3], motion[:3, 3]
    w, x, y, z = quaternion(rotation)
    left_product = np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
    count = splats.sh.shape[1]
    mixing = _mixing(rotation)[:count, :count].astype(np.float32)
    with np.errstate(invalid="ignore"):  # A file may hold infinities, which stay not finite.
        return replace(
            splats,
            means=splats.means @ rotation.T + translation,
            quats=splats.quats @ left_product.T,
            sh=mixing @ splats.sh,
        )


def flipped(splats: Splats, signs: tuple[int, int, int]) -> Splats:
    """Reverse the axes whose sign is −1: the world's, and each splat's own. Only signs change."""
    flips = np.array(signs, np.float32)
    parities = np.rint(_mixing(np.diag(flips)).diagonal()).astype(np.float32)
    return replace(
        splats,
        means=splats.means * flips,
        quats=splats.quats * np.array([1, *(flips * flips.prod())], np.float32),
        sh=splats.sh * parities[: splats.sh.shape[1], None],
    )


def quaternion(rotation: Array) -> Array:
    """Return a rotation matrix's unit quaternion, w first."""
    # This is 4·q·qᵀ. Every row is a multiple of q, and the largest is the most accurate.
    outer = np.empty((4, 4))
    outer[0, 0] = 1 + rotation.trace()
    outer[0, 1:] = outer[1:, 0] = (rotation - rotation.T)[(2, 0, 1), (1, 2, 0)]
    outer[1:, 1:] = rotation + rotation.T + (1 - rotation.trace()) * np.eye(3)
    return unit_vectors(outer[outer.diagonal().argmax()])


def _mixing(turn: Array) -> Array:
    """Return the [16, 16] map of coefficients that shows at turn·d the colour that was at d."""
    directions = unit_vectors(np.random.default_rng(0).normal(size=(32, 3)))
    before, after = harmonics(directions), harmonics(directions @ turn.T)
    mixing = np.eye(16)
    for rows in _DEGREES:
        mixing[rows, rows] = np.linalg.lstsq(after[:, rows], before[:, rows])[0]
    return mixing
