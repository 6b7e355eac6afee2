"""A pinhole camera: x right, y down, z forward, and the first pixel's centre at (0.5, 0.5)."""

import math
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from fucina.device.buffer import Array
from fucina.errors import InputError
from fucina.splat.arguments import as_floats

MAX_SIDE = 16384


@dataclass(frozen=True, eq=False)
class Camera:
    world_to_camera: Array
    """[4, 4], float64."""
    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int

    def __post_init__(self) -> None:
        for side in (self.width, self.height):
            if not isinstance(side, Integral) or not 1 <= side <= MAX_SIDE:
                raise InputError(
                    f"An image's sides must be whole numbers from 1 to {MAX_SIDE:,}, "
                    f"not {self.width!r} and {self.height!r}."
                )
        object.__setattr__(self, "width", int(self.width))
        object.__setattr__(self, "height", int(self.height))
        if not (0 < self.fx < math.inf and 0 < self.fy < math.inf):
            raise InputError(f"Focal lengths must be positive, not {self.fx} and {self.fy}.")
        if not (math.isfinite(self.cx) and math.isfinite(self.cy)):
            raise InputError(f"The principal point ({self.cx}, {self.cy}) is not finite.")
        require_pose(self.world_to_camera)

    @classmethod
    def from_matrices(
        cls, world_to_camera: object, intrinsics: object, width: int, height: int
    ) -> "Camera":
        matrix = as_floats("intrinsics", intrinsics, np.float64)
        if matrix.shape != (3, 3) or matrix[0, 1] or matrix[1, 0] or any(matrix[2] != (0, 0, 1)):
            raise InputError("intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]].")
        (fx, _, cx), (_, fy, cy), _ = matrix.tolist()
        pose = as_floats("world_to_camera", world_to_camera, np.float64)
        return cls(pose, fx, fy, cx, cy, width, height)

    @property
    def eye(self) -> Array:
        """Where the camera is in the world."""
        return np.linalg.solve(self.world_to_camera[:3, :3], -self.world_to_camera[:3, 3])

    def resized(self, width: int, height: int) -> "Camera":
        """Return the camera of this one's picture at another size. Each axis has its own ratio."""
        x, y = width / self.width, height / self.height
        fx, fy, cx, cy = self.fx * x, self.fy * y, self.cx * x, self.cy * y
        return replace(self, fx=fx, fy=fy, cx=cx, cy=cy, width=width, height=height)

    def shrunk(self, factor: float) -> "Camera":
        width, height = (max(round(side / factor), 1) for side in (self.width, self.height))
        return self.resized(width, height)

    def within(self, longest_side: float) -> "Camera":
        """Return this camera, shrunk if a side of its picture is longer."""
        excess = max(self.width, self.height) / longest_side
        return self.shrunk(excess) if excess > 1 else self

    def project(self, points: Array) -> tuple[Array, Array]:
        """Return the pixel coordinates [N, 2] of points, and whether each is in the picture."""
        local = points @ self.world_to_camera[:3, :3].T + self.world_to_camera[:3, 3]
        in_front = local[:, 2] > 0
        pixels = local[:, :2] / np.where(in_front, local[:, 2], 1)[:, None]
        pixels = pixels * (self.fx, self.fy) + (self.cx, self.cy)
        return pixels, in_front & ((pixels >= 0) & (pixels < (self.width, self.height))).all(axis=1)

    def unproject(self, pixels: ArrayLike, depths: ArrayLike) -> Array:
        """Return the world's points [N, 3] at pixel coordinates [N, 2], and one depth or N."""
        plane = (np.asarray(pixels) - (self.cx, self.cy)) / (self.fx, self.fy)
        local = np.column_stack([plane, np.ones(len(plane))]) * np.reshape(depths, (-1, 1))
        points: Array = local @ np.linalg.inv(self.world_to_camera[:3, :3]).T + self.eye
        return points


def require_pose(matrix: Array) -> None:
    """Refuse what is not an invertible affine map."""
    if matrix.shape != (4, 4):
        raise InputError(f"A pose must have the shape [4, 4], not {list(matrix.shape)}.")
    if not (np.abs(matrix) < 1e30).all():
        raise InputError("The pose is not finite.")
    if not np.allclose(matrix[3], (0, 0, 0, 1), atol=1e-4):
        raise InputError("The last row of a pose must be [0, 0, 0, 1]. Is it transposed?")
    largest, _, least = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    if least <= 1e-6 * largest:
        raise InputError("The pose is singular.")
