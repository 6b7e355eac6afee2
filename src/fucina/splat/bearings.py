"""Which way is up in a scene, where its middle is, and from where to look at it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import InputError
from fucina.splat.camera import Camera
from fucina.splat.motion import moved
from fucina.splat.splats import Splats, unit_vectors

UP = np.array([0.0, -1.0, 0.0])
"""What the viewers of splat files take to be up."""

_FIELD_OF_VIEW = math.radians(50)
_WIDEST_VIEW = math.radians(150)
_ELEVATION = math.radians(20)
_SAMPLE = 100_000
_ROLL_VARIANCE = 0.01  # Of a hand that tries to hold a camera level: about (6°)².
_PULL_TO_POINTS = 0.01  # Decides the focus along lines of sight that are parallel.


@dataclass(frozen=True, eq=False)
class Bearings:
    up: Array
    """Of length 1."""
    centre: Array
    eye: Array
    """A good place to look at the centre from."""
    field_of_view: float
    """Across the shorter side of a picture, in radians."""
    motion: Array = field(default_factory=lambda: np.eye(4))
    """How the splats were moved since they were fitted to their scene's cameras."""

    @classmethod
    def of_cameras(cls, cameras: Sequence[Camera], points: Array) -> "Bearings":
        """Take them from the cameras of a capture. `points` are on what these look at."""
        up, eyes = find_up(cameras), np.array([camera.eye for camera in cameras])
        forwards = _axes(cameras)[:, 2]
        centre = _focus(eyes, forwards, _extent(points)[0])
        sightlines = unit_vectors(centre - eyes)
        # The camera that faces the centre best, among those at a usual height.
        slopes = sightlines @ up
        oddness = np.linalg.norm(sightlines - forwards, axis=1) + abs(slopes - np.median(slopes))
        best = cameras[oddness.argmin()]
        if np.allclose(best.eye - centre, 0):
            centre = centre + forwards[oddness.argmin()]
        half_side = min(best.width / best.fx, best.height / best.fy) / 2
        return cls(up, centre, best.eye, min(2 * math.atan(half_side), _WIDEST_VIEW))

    @classmethod
    def of_points(cls, points: Array, up: Array = UP) -> "Bearings":
        """With no cameras to go by, stand back until most of the points are in sight."""
        centre, radius = _extent(points)
        _, _, forward = _frame(up, np.array([0.0, 0.0, 1.0]))
        away = math.sin(_ELEVATION) * up - math.cos(_ELEVATION) * forward
        distance = radius / math.sin(_FIELD_OF_VIEW / 2)
        return cls(up, centre, centre + distance * away, _FIELD_OF_VIEW)

    @property
    def distance(self) -> float:
        return float(np.linalg.norm(self.centre - self.eye))

    def camera(self, width: int, height: int) -> Camera:
        """Return the camera at the eye, level and facing the centre."""
        forward = unit_vectors(self.centre - self.eye)
        right = _frame(self.up, forward)[0]
        pose = np.eye(4)
        pose[:3, :3] = right, np.cross(forward, right), forward
        pose[:3, 3] = -pose[:3, :3] @ self.eye
        focal = min(width, height) / 2 / math.tan(self.field_of_view / 2)
        return Camera(pose, focal, focal, width / 2, height / 2, width, height)

    def orbit(self, frames: int, width: int, height: int) -> list[Camera]:
        """Return cameras evenly around the centre, at the eye's height, starting at the eye."""
        frame = _frame(self.up, self.centre - self.eye)
        _, down, forward = frame @ (self.eye - self.centre)
        angles = np.arange(frames) * (2 * math.pi / frames)
        offsets = [(-forward * math.sin(a), down, forward * math.cos(a)) for a in angles]
        eyes = self.centre + np.array(offsets) @ frame
        return [replace(self, eye=eye).camera(width, height) for eye in eyes]

    def levelling(self) -> Array:
        """Return the motion that makes `UP` up and the centre the origin. The eye faces along z."""
        motion = np.eye(4)
        motion[:3, :3] = _frame(self.up, self.centre - self.eye)
        motion[:3, 3] = -motion[:3, :3] @ self.centre
        return motion

    def levelled(self, splats: Splats) -> tuple[Splats, "Bearings"]:
        """Return the splats after `levelling`, and bearings that remember that motion."""
        motion = self.levelling()
        eye = motion[:3] @ (*self.eye, 1)
        bearings = Bearings(UP, np.zeros(3), eye, self.field_of_view, motion @ self.motion)
        return moved(splats, motion), bearings

    def in_scene(self, splats: Splats) -> Splats:
        """Return the splats where their scene's cameras expect them."""
        is_there = np.array_equal(self.motion, np.eye(4))
        return splats if is_there else moved(splats, np.linalg.inv(self.motion))


def find_up(cameras: Sequence[Camera]) -> Array:
    """People tilt a camera freely but keep it level, so up is square to every camera's x axis.

    As far as those axes are all alike, the cameras' own up decides.
    """
    axes = _axes(cameras)
    rights, usual_up = axes[:, 0], -axes[:, 1].mean(axis=0)
    if np.linalg.norm(usual_up) < 1e-6:
        usual_up = -axes[0, 1]
    spread = rights.T @ rights / len(rights)
    return unit_vectors(np.linalg.solve(spread + _ROLL_VARIANCE * np.eye(3), usual_up))


def parse_axis(name: str) -> Array:
    """Turn `z`, `+z` or `-y` into a direction."""
    text = name.strip().lower().replace("−", "-")
    if text not in [sign + axis for sign in ("", "+", "-") for axis in "xyz"]:
        raise InputError(f"Up must be x, y, z, -x, -y or -z, not {name!r}.")
    axis: Array = np.eye(3)["xyz".index(text[-1])]
    return -axis if text[0] == "-" else axis


def _axes(cameras: Sequence[Camera]) -> Array:
    """Return each camera's right, down and forward: [N, 3, 3]."""
    return unit_vectors(np.array([camera.world_to_camera[:3, :3] for camera in cameras]))


def _focus(eyes: Array, forwards: Array, middle: Array) -> Array:
    """Return the point nearest to all lines of sight, or `middle` if they meet in none."""
    across = np.eye(3) - forwards[:, :, None] * forwards[:, None]
    focus = np.linalg.solve(
        across.mean(axis=0) + _PULL_TO_POINTS * np.eye(3),
        np.einsum("nij,nj->i", across, eyes) / len(eyes) + _PULL_TO_POINTS * middle,
    )
    in_front = np.einsum("ni,ni->n", focus - eyes, forwards) > 0
    return focus if in_front.mean() > 0.8 else middle


def _extent(points: Array) -> tuple[Array, float]:
    """Return the centre and radius of a ball that holds an object, or the bulk of a scene."""
    sample = points[:: len(points) // _SAMPLE + 1].astype(np.float64)
    sample = sample[np.isfinite(sample).all(axis=1)]
    if not len(sample):
        return np.zeros(3), 1.0
    centre = np.quantile(sample, (0.1, 0.9), axis=0).mean(axis=0)
    most, nearly_all = np.quantile(np.linalg.norm(sample - centre, axis=1), (0.85, 0.999))
    has_background = nearly_all > 2 * most
    radius = (1.2 * most if has_background else 1.1 * nearly_all) or 1.0
    return centre, float(max(radius, 1e-7 * np.abs(centre).max()))  # Float32 holds nothing finer.


def _frame(up: Array, heading: Array) -> Array:
    """Return the right, down and forward of someone who stands upright and faces `heading`."""
    right = np.cross(unit_vectors(heading), up)
    if np.linalg.norm(right) < 1e-6:
        right = np.cross(np.eye(3)[np.abs(up).argmin()], up)
    right = unit_vectors(right)
    return np.array([right, -up, np.cross(up, right)])
