"""Cameras and splats for the tests, and a step's kernels between guard bands."""

import numpy as np

from fucina.evidence.harness import Harness
from fucina.splat.camera import Camera
from fucina.splat.kernels import layout, reference
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.pipeline import Canvas, Pipeline


def make_camera(width, height):
    """Turned and moved, with fx ≠ fy and its principal point off centre."""
    pose = np.eye(4)
    pose[:3, :3] = reference.rotations(np.array([[0.8, 0.3, -0.4, 0.2]]))[0]
    pose[:3, 3] = (0.2, -0.1, 3)
    side = max(width, height)
    return Camera(pose, 1.1 * side, 0.95 * side, 0.46 * width, 0.55 * height, width, height)


def place(camera, pixels, depths):
    """Return the world's points at these pixel coordinates and depths."""
    plane = (np.asarray(pixels) - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
    local = np.column_stack([plane, np.ones(len(plane))]) * np.reshape(depths, (-1, 1))
    return local @ camera.world_to_camera[:3, :3] + camera.eye


def make_table(camera, count, seed=0):
    """Splats of all shapes, some opaque, some outside the guard band, some behind the camera."""
    random = np.random.default_rng(seed)
    table = random.normal(0, 0.4, (count, layout.PARAMETER_ROWS))
    pixels = random.uniform(-0.3, 1.3, (count, 2)) * (camera.width, camera.height)
    depths = random.uniform(1, 5, count) * np.where(np.arange(count) % 17 == 16, -1, 1)
    table[:, :3] = place(camera, pixels, depths)
    table[:, 3:6] = random.normal(-2.4, 0.9, (count, 3))
    table[:, 10] = random.normal(1, 4, count)
    return table.astype(np.float32)


def make_step(camera):
    step = layout.camera_step(camera)
    values = {
        "background": (0.2, 0.7, 0.4),
        "l1_weight": 8e-4,
        "ssim_weight": 3e-4,
        "alpha_weight": 2e-4,
        "mean_rate": 1e-3,
        "scale_rate": 5e-3,
        "quat_rate": 2e-3,
        "opacity_rate": 1e-2,
        "colour_rate": 3e-3,
        "harmonics_rate": 4e-4,
        "unbias_first": 1.3,
        "unbias_second": 20,
        "scores": 1,
    }
    for name, value in values.items():
        step[name] = value
    return step


class Rig:
    """As in training, the canvas is larger than the image, and buffers than their counts."""

    def __init__(self, device, table, camera, pairs=30_000, variants=None):
        self.device, self.camera, self.count = device, camera, len(table)
        self.harness = Harness(device)
        launcher = Launcher(device.backend, variants)
        self.canvas = Canvas(self.harness, launcher, camera.width + 9, camera.height + 3)
        self.groups = self.count // layout.GROUP + 2
        self.parameters = self.upload_table(table)
        self.pipeline = Pipeline(self.canvas, self.parameters, pairs)
        self.step = make_step(camera)
        device.write(self.canvas.step, self.step)
        device.write(self.canvas.count("splats"), np.array([self.count], np.int32))

    def upload_table(self, table):
        return self.harness.upload(layout.to_groups(table, self.groups))

    def table(self, buffer):
        return layout.from_groups(self.device.read(buffer), self.count)

    def state(self):
        return self.device.read(self.canvas.state)[0]

    def picture(self, planes):
        planes = self.device.read(planes)
        return planes[:, : self.camera.height, : self.camera.width].transpose(1, 2, 0)

    def planes(self, picture):
        """What lies outside the image is NaN, or 255."""
        planes = np.full(self.canvas.image.shape, 255 if picture.dtype == np.uint8 else np.nan)
        planes[:, : self.camera.height, : self.camera.width] = picture.transpose(2, 0, 1)
        return planes.astype(picture.dtype)
