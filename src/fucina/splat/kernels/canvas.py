"""The records and the pictures of one step, and the loss between them."""

from functools import cached_property

import numpy as np

from fucina.device import Buffer, Contract, Launch
from fucina.device.buffer import Array, Shape, ceil_div, round_up
from fucina.splat.kernels import contracts
from fucina.splat.kernels.launcher import Launcher, over_blocks, over_items
from fucina.splat.kernels.layout import STATE, STEP
from fucina.splat.kernels.sort import Allocator


def planes_for(width: int, height: int) -> Shape:
    """Return the shape of a picture on a device: RGBA, with rows padded to whole vectors."""
    return 4, height, round_up(width, 16)


def as_planes(pixels: Array, shape: Shape) -> Array:
    """Turn [height, width, channels] into planes of `shape`, padded with zeros."""
    planes = np.zeros(shape, pixels.dtype)
    height, width, channels = pixels.shape
    planes[:channels, :height, :width] = pixels.transpose(2, 0, 1)
    return planes


class Canvas:
    """The current step's records, and planes for any image up to a size."""

    def __init__(self, memory: Allocator, launcher: Launcher, width: int, height: int) -> None:
        self.memory, self.launcher = memory, launcher
        self.tiles = launcher.shapes.tiles(width, height)
        self.step = memory.upload(np.zeros(1, STEP))
        self.state = memory.upload(np.zeros(1, STATE))
        self.image = memory.allocate(planes_for(width, height), np.float32)

    @cached_property
    def image_gradient(self) -> Buffer:
        return self.memory.allocate(self.image.shape, np.float32)

    @cached_property
    def adjusted(self) -> Buffer:
        """The image after masks and exposure."""
        return self.memory.allocate(self.image.shape, np.float32)

    @cached_property
    def errors(self) -> Buffer:
        """For each patch and channel, the sums of absolute errors and of 1 − SSIM."""
        _, rows, pitch = self.image.shape
        patch = self.launcher.shapes.patch
        patches = ceil_div(rows, patch) * ceil_div(pitch, patch)
        return self.memory.allocate((patches, 4, 2), np.float32)

    @cached_property
    def _slopes(self) -> Buffer:
        return self.memory.allocate((3, 3, *self.image.shape[1:]), np.float32)

    def holds(self, width: int, height: int) -> bool:
        _, rows, pitch = self.image.shape
        tiles = self.launcher.shapes.tiles(width, height)
        return height <= rows and width <= pitch and tiles <= self.tiles

    def count(self, field: str) -> Buffer:
        """Return one count of the state, as a buffer of its own."""
        return self.state.view((1,), np.int32, dict(STATE.fields or ())[field][1])

    def loss(self, targets: Buffer, image: Buffer | None = None) -> list[Launch]:
        """From an image, by default its own, to `errors` and `image_gradient`."""

        def launch(contract: Contract, **buffers: Buffer) -> Launch:
            return over_blocks(
                self.launcher.kernel(contract, PATCH=self.launcher.shapes.patch),
                4 * self.errors.shape[0],
                step=self.step,
                image=self.image if image is None else image,
                targets=targets,
                errors=self.errors,
                **buffers,
            )

        if self.launcher.choices["ssim"] == "fused":
            return [launch(contracts.LOSS, image_gradient=self.image_gradient)]
        return [
            launch(contracts.SSIM_FORWARD, slopes=self._slopes),
            launch(
                contracts.SSIM_BACKWARD, slopes=self._slopes, image_gradient=self.image_gradient
            ),
        ]

    def finish_step(self, plan: Buffer) -> Launch:
        kernel = self.launcher.kernel(contracts.FINISH_STEP)
        return over_items(kernel, 1, plan=plan, step=self.step, state=self.state)
