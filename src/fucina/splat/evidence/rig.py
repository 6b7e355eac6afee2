"""Cameras and splats to check kernels on, and a step's kernels between guard bands."""

import numpy as np
from numpy.typing import ArrayLike

from fucina.device import Buffer, Contract
from fucina.device.buffer import Array
from fucina.evidence.harness import CheckError, Harness, compare
from fucina.splat.camera import Camera
from fucina.splat.kernels import layout, reference
from fucina.splat.kernels.canvas import Canvas
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.pipeline import Pipeline
from fucina.splat.kernels.work import Work, segments


def require(holds: object, claim: str) -> None:
    if not holds:
        raise CheckError(f"it is not true that {claim}")


def expect(contract: Contract, operand: str, actual: Array, truth: ArrayLike) -> None:
    compare(f"{contract.name}.{operand}", actual, truth, contract[operand].tolerance)


def launcher_of(harness: Harness, antialias: bool = False) -> Launcher:
    choices = harness.choices if harness.choices.stages else None
    return Launcher(harness.device.backend, choices, antialias)


def run(harness: Harness, *work: Work) -> None:
    for part in segments(work):
        if isinstance(part, list):
            harness.run(*part)
        else:
            part(harness.device)


def make_camera(width: int, height: int) -> Camera:
    """Turned and moved, with fx ≠ fy and its principal point off centre."""
    pose = np.eye(4)
    pose[:3, :3] = reference.rotations(np.array([[0.8, 0.3, -0.4, 0.2]]))[0]
    pose[:3, 3] = (0.2, -0.1, 3)
    side = max(width, height)
    return Camera(pose, 1.1 * side, 0.95 * side, 0.46 * width, 0.55 * height, width, height)


def make_table(camera: Camera, count: int, seed: int = 0) -> Array:
    """Splats of all shapes, some opaque, some outside the guard band, some behind the camera."""
    random = np.random.default_rng(seed)
    table = random.normal(0, 0.4, (count, layout.PARAMETER_ROWS))
    pixels = random.uniform(-0.3, 1.3, (count, 2)) * (camera.width, camera.height)
    depths = random.uniform(1, 5, count) * np.where(np.arange(count) % 17 == 16, -1, 1)
    table[:, layout.TENSORS["means"]] = camera.unproject(pixels, depths)
    table[:, layout.TENSORS["scales"]] = random.normal(-2.4, 0.9, (count, 3))
    table[:, layout.OPACITY] = random.normal(1, 4, count)
    return table.astype(np.float32)


def make_step(camera: Camera) -> Array:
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


def make_pictures(width: int, height: int) -> tuple[Array, Array]:
    """A render near its target. Both are transparent on the right, where patches are skipped."""
    random = np.random.default_rng(width)
    target = random.integers(256, size=(height, width, 4), dtype=np.uint8)
    image = target / 255 + random.normal(0, 0.1, target.shape)
    image[..., :3] *= image[..., 3:]
    image[:, 50:], target[:, 50:, 3] = 0, 0
    return image.astype(np.float32), target


class Rig:
    """As in training, the canvas is larger than the image, and buffers than their counts."""

    def __init__(
        self,
        harness: Harness,
        table: Array,
        camera: Camera,
        pairs: int = 30_000,
        antialias: bool = False,
    ) -> None:
        self.harness, self.device, self.camera = harness, harness.device, camera
        self.launcher = launcher_of(harness, antialias)
        self.canvas = Canvas(harness, self.launcher, camera.width + 9, camera.height + 3)
        self.groups = len(table) // layout.GROUP + 2
        self.parameters = self.upload_table(table)
        self.pipeline = Pipeline(self.canvas, self.parameters, pairs)
        self.step = make_step(camera)
        self.change_step()
        self.set_count(len(table))

    def run(self, *work: Work) -> None:
        run(self.harness, *work)

    def change_step(self, **fields: float) -> None:
        for name, value in fields.items():
            self.step[name] = value
        self.device.write(self.canvas.step, self.step)

    def set_count(self, splats: int) -> None:
        self.count = splats
        self.device.write(self.canvas.count("splats"), np.array([splats], np.int32))

    def upload_table(self, table: Array) -> Buffer:
        return self.harness.upload(layout.to_groups(table, self.groups))

    def table(self, buffer: Buffer) -> Array:
        return layout.from_groups(self.device.read(buffer), self.count)

    def state(self, field: str) -> int:
        return int(self.device.read(self.canvas.state)[0][field])

    def picture(self, planes: Buffer) -> Array:
        whole = self.device.read(planes)
        return whole[:, : self.camera.height, : self.camera.width].transpose(1, 2, 0)

    def planes(self, picture: Array) -> Array:
        """What lies outside the image is NaN, or 255."""
        planes = np.full(self.canvas.image.shape, 255 if picture.dtype == np.uint8 else np.nan)
        planes[:, : self.camera.height, : self.camera.width] = picture.transpose(2, 0, 1)
        return planes.astype(picture.dtype)


class StepRig(Rig):
    """With a target and an optimiser's state, for whole steps."""

    CAMERA = make_camera(37, 22)

    def __init__(
        self, harness: Harness, table: Array, pairs: int = 30_000, antialias: bool = False
    ) -> None:
        super().__init__(harness, table, self.CAMERA, pairs, antialias)
        random, pixels = np.random.default_rng(2), (self.camera.height, self.camera.width, 4)
        self.target = random.integers(256, size=pixels, dtype=np.uint8)
        self.old_moments = random.uniform(1e-6, 1e-4, (len(table), layout.MOMENT_ROWS))
        self.moments = self.upload_table(self.old_moments)
        self.statistics = self.upload_table(np.zeros((len(table), layout.STATISTICS_ROWS)))
        self.plan = np.concatenate([self.step] * 2, dtype=layout.STEP)
        self.plan["seed"] = (0, 77)
        self.loss = self.canvas.loss(harness.upload(self.planes(self.target)[None]))

    def step_work(self) -> list[Work]:
        return [
            *self.pipeline.forward(),
            *self.loss,
            *self.pipeline.backward_and_update(self.moments, self.statistics),
            self.canvas.finish_step(self.harness.upload(self.plan)),
        ]
