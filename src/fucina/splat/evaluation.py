"""Score splats against photographs, both as 8-bit pictures over one background."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fucina.device import Device
from fucina.device.buffer import Array
from fucina.errors import InputError
from fucina.progress import progress
from fucina.splat.kernels.canvas import Canvas, as_planes
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.layout import STEP
from fucina.splat.renderer import Renderer
from fucina.splat.scenes import View, largest_sides
from fucina.splat.scenes.images import read_mask, read_views
from fucina.splat.splats import Splats

BACKGROUNDS = {"white": 1.0, "black": 0.0}
_LEAST_SQUARED_ERROR = 1e-10  # Equal pictures score 100 dB, since JSON has no infinity.


@dataclass(frozen=True)
class Scores:
    """Means over the views."""

    psnr: float
    ssim: float
    views: int


def background_level(name: str) -> float:
    if name not in BACKGROUNDS:
        raise InputError(f"The background must be {' or '.join(BACKGROUNDS)}, not {name!r}.")
    return BACKGROUNDS[name]


def over_background(premultiplied: Array, level: float) -> Array:
    """Turn float [height, width, 4] into uint8 [height, width, 3]."""
    colours = premultiplied[..., :3] + level * (1 - premultiplied[..., 3:])
    pixels: Array = np.rint(255 * colours.clip(0, 1)).astype(np.uint8)
    return pixels


def premultiply(pixels: Array) -> Array:
    """Turn a photograph's uint8 RGBA into the form of a render."""
    image: Array = pixels / np.float32(255)
    image[..., :3] *= image[..., 3:]
    return image


def psnr(ours: Array, truth: Array) -> float:
    """Of two uint8 pictures."""
    squared_error = np.mean(np.square(ours.astype(np.int32) - truth)) / 255**2
    return float(-10 * np.log10(max(squared_error, _LEAST_SQUARED_ERROR)))


def render_views(device: Device, splats: Splats, views: Sequence[View]) -> Iterator[Array]:
    renderer = Renderer(device, splats, *largest_sides(views))
    with progress("Rendering", len(views)) as advance:
        for view in views:
            yield renderer.render(view.camera)
            advance(1)


def evaluate(device: Device, splats: Splats, views: Sequence[View], background: str) -> Scores:
    """Masked pixels do not count, and neither does a view that has no others."""
    level = background_level(background)
    similarity = _Similarity(device, *largest_sides(views))
    images, photographs = render_views(device, splats, views), read_views(views)
    psnrs, ssims = [], []
    for view, image, photograph in zip(views, images, photographs, strict=True):
        ours, truth = over_background(image, level), over_background(premultiply(photograph), level)
        kept = read_mask(view)
        if kept.any():
            ours[~kept] = truth[~kept] = 0  # The windows of SSIM reach under the mask.
            psnrs.append(psnr(ours[kept], truth[kept]))
            # Equal pixels add no dissimilarity, so all of it is that of the kept ones.
            ssims.append(1 - (1 - similarity.of(ours, truth)) / kept.mean())
    if not psnrs:
        raise InputError(
            f"The masks, such as {views[0].mask}, are black: nothing is left to score."
        )
    return Scores(float(np.mean(psnrs)), float(np.mean(ssims)), len(psnrs))


class _Similarity:
    """SSIM by the loss's kernel: 11 taps, σ 1.5, zeros outside the picture."""

    def __init__(self, device: Device, width: int, height: int) -> None:
        self._device = device
        self._canvas = Canvas(device, Launcher(device.backend), width, height)
        self._target = device.allocate((1, *self._canvas.image.shape), np.uint8)
        self._program = device.record(self._canvas.loss(self._target))

    def of(self, first: Array, second: Array) -> float:
        device, canvas = self._device, self._canvas
        step = np.zeros(1, STEP)
        step["height"], step["width"] = first.shape[:2]
        image, target = (as_planes(picture, canvas.image.shape) for picture in (first, second))
        image[3] = target[3] = 255
        device.write(canvas.step, step)
        device.write(canvas.image, image * np.float32(1 / 255))
        device.write(self._target, target[None])
        self._program.replay()
        return 1 - float(device.read(canvas.errors)[..., 1].sum(dtype=np.float64)) / first.size
