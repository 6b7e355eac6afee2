"""Draw splats from any camera, and differentiate the picture."""

import threading
from functools import cache, cached_property

import numpy as np
from numpy.typing import ArrayLike

from fucina.device import Buffer, Device, Program, open_device
from fucina.device.buffer import Array, ceil_div
from fucina.errors import InputError
from fucina.evidence.variants import Choices
from fucina.splat.arguments import as_floats, as_switch
from fucina.splat.camera import Camera
from fucina.splat.kernels import layout
from fucina.splat.kernels.canvas import Canvas, as_planes
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.pipeline import Pipeline, room_for_pairs
from fucina.splat.kernels.work import record
from fucina.splat.splats import Splats

_PAIRS_PER_SPLAT = 8


class Renderer:
    """Keeps splats on a device, and draws them at any size up to `width` by `height`."""

    def __init__(
        self,
        device: Device,
        splats: Splats,
        width: int,
        height: int,
        choices: Choices | None = None,
    ) -> None:
        self._device = device
        self._count, self._harmonics = splats.sh.shape[:2]
        launcher = Launcher(device.backend, choices, splats.antialiased)
        self._canvas = Canvas(device, launcher, width, height)
        groups = max(ceil_div(self._count, layout.GROUP), 1)
        self._parameters = device.upload(layout.to_groups(layout.to_table(splats), groups))
        self._build(_PAIRS_PER_SPLAT * groups * layout.GROUP)

    def replace(self, splats: Splats) -> None:
        """Draw other splats from now on. There must be as many."""
        groups = self._parameters.shape[0]
        self._device.write(self._parameters, layout.to_groups(layout.to_table(splats), groups))

    def follow(self, parameters: Buffer, count: int) -> None:
        """Draw splats that are on the device already, such as those in training."""
        self._count = count
        if parameters is not self._parameters:
            self._parameters = parameters
            self._build(self.pipeline.pairs)

    def _build(self, pairs: int) -> None:
        self.pipeline = Pipeline(self._canvas, self._parameters, pairs)
        self.forward: Program = record(
            self._device, self._canvas.launcher.choices, self.pipeline.forward()
        )
        self.__dict__.pop("backward", None)  # It is recorded again when it is next wanted.

    @cached_property
    def backward(self) -> Program:
        return record(self._device, self._canvas.launcher.choices, self.pipeline.backward())

    def render(self, camera: Camera) -> Array:
        """Return [height, width, 4]: premultiplied colour, and alpha."""
        if not self._canvas.holds(camera.width, camera.height):
            raise ValueError("the camera's image is larger than the renderer's")
        fresh = np.zeros(1, layout.STATE)
        fresh["splats"] = self._count
        self._device.write(self._canvas.step, layout.camera_step(camera))
        while True:
            self._device.write(self._canvas.state, fresh)
            self.forward.replay()
            state = self._device.read(self._canvas.state)[0]
            if not state["overflow"]:
                break
            needed = int(state["pairs_needed"])
            self._build(room_for_pairs(needed, self._device, self._canvas.launcher))
        planes = self._device.read(self._canvas.image)
        return np.stack(list(planes[:, : camera.height, : camera.width]), axis=-1)

    def differentiate(self, grad_image: Array) -> Splats:
        """Return the gradient of sum(image · grad_image), for the image rendered last."""
        planes = as_planes(grad_image.astype(np.float32, copy=False), self._canvas.image.shape)
        self._device.write(self._canvas.image_gradient, planes)
        self.backward.replay()
        table = layout.from_groups(self._device.read(self.pipeline.gradients), self._count)
        return layout.from_table(table, self._harmonics)


class Frame:
    """A picture that `rasterize` drew. It holds its splats on the device until it is freed."""

    image: Array
    """float32 [height, width, 4]: premultiplied RGB, and alpha."""

    def __init__(self, device: Device, splats: Splats, camera: Camera) -> None:
        self._renderer = Renderer(device, splats, camera.width, camera.height)
        self._lock = threading.Lock()
        self.image = self._renderer.render(camera)

    def backward(self, grad_image: ArrayLike) -> dict[str, Array]:
        """Return the gradients of `sum(image * grad_image)`. It may be called again and again.

        They are by the raw `means`, `scales`, `quats`, `opacities` and `sh`, under those keys and
        in those arrays' shapes, as float32.
        """
        gradient = as_floats("grad_image", grad_image)
        if gradient.shape != self.image.shape:
            raise InputError(
                f"grad_image must have the image's shape, {list(self.image.shape)}, "
                f"not {list(gradient.shape)}."
            )
        if not np.isfinite(gradient).all():
            raise InputError("grad_image holds NaN or infinity.")
        with self._lock:
            return self._renderer.differentiate(gradient).arrays()


def rasterize(
    means: ArrayLike,
    scales: ArrayLike,
    quats: ArrayLike,
    opacities: ArrayLike,
    sh: ArrayLike,
    *,
    world_to_camera: ArrayLike,
    intrinsics: ArrayLike,
    width: int,
    height: int,
    antialias: bool = False,
    device: str = "auto",
    threads: int | None = None,
) -> Frame:
    """Draw splats, given as the raw values of a `.ply`: see `Splats` for their shapes.

    `world_to_camera` is [4, 4], with x right, y down and z forward. `intrinsics` is
    [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], for a picture of `width` by `height` pixels whose first
    has its centre at (0.5, 0.5). `antialias` applies Mip-Splatting's 2D filter, for splats that
    are `antialiased`.

    `device` is `auto`, `cpu`, `cuda`, `webgpu` or `metal`, and stays open for later calls.
    `threads` is how many the CPU uses: by default, one for each usable core.
    """
    given = {"means": means, "scales": scales, "quats": quats, "opacities": opacities, "sh": sh}
    arrays = {name: as_floats(name, values) for name, values in given.items()}
    splats = Splats(**arrays, antialiased=as_switch("antialias", antialias))
    if not (finite := splats.finite()).all():
        raise InputError(f"Splat {finite.argmin()} holds NaN or infinity.")
    camera = Camera.from_matrices(world_to_camera, intrinsics, width, height)
    return Frame(_lasting_device(device, threads), splats, camera)


# Frames outlive the call, and a caller may ask for thousands: each device is opened once.
_lasting_device = cache(open_device)
