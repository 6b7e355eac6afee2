"""Write what cameras see of splats: as images or an animation, with depth if it is wanted."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fucina.device import Device
from fucina.device.buffer import Array, round_up
from fucina.errors import InputError
from fucina.extras import needing
from fucina.progress import progress
from fucina.splat.camera import Camera
from fucina.splat.evaluation import background_level, over_background
from fucina.splat.formats import require_free
from fucina.splat.renderer import Renderer
from fucina.splat.scenes.images import write_png
from fucina.splat.splats import SH_0, Splats
from fucina.storage import atomic_write

MOST_HELD_PIXELS = 10**9
"""A GIF or a WebP is made with all of its frames in memory."""

_LONGEST_SIDE = 16_383  # Of a WebP, and nearly of H.264.
_ANIMATIONS = (".gif", ".webp", ".mp4")
_OTHER_MEDIA = (".png", ".apng", ".jpg", ".jpeg", ".avi", ".m4v", ".mkv", ".mov", ".webm")
_COVERED = 0.5  # The alpha from which a pixel has a depth.
_DEPTH_UNIT = 2.0**-10  # Colours are offset by a half, which must not cost depth its precision.


@dataclass(frozen=True)
class Film:
    """What to draw."""

    splats: Splats
    cameras: Sequence[Camera]
    background: str = "white"
    with_depth: bool = False

    def frames(self, device: Device) -> Iterator[tuple[Array, Array | None]]:
        """Yield each camera's uint8 picture, and its depth."""
        level = background_level(self.background)
        sides = max(c.width for c in self.cameras), max(c.height for c in self.cameras)
        colours = Renderer(device, self.splats, *sides)
        depths = Renderer(device, self.splats, *sides) if self.with_depth else None
        with progress("Rendering", len(self.cameras)) as advance:
            for camera in self.cameras:
                picture = over_background(colours.render(camera), level)
                yield picture, render_depth(depths, self.splats, camera) if depths else None
                advance(1)


def render_depth(renderer: Renderer, splats: Splats, camera: Camera) -> Array:
    """Return float32 [height, width]: the splats' z in the camera, blended as colours are.

    It is 0 where they cover less than half of a pixel. The renderer is left with other colours.
    """
    along, offset = camera.world_to_camera[2, :3], camera.world_to_camera[2, 3]
    sh = ((splats.means @ along + offset) / _DEPTH_UNIT - 0.5) / SH_0
    renderer.replace(replace(splats, sh=np.broadcast_to(sh[:, None, None], (len(splats), 1, 3))))
    image = renderer.render(camera)
    alpha = image[..., 3]
    return np.where(alpha >= _COVERED, _DEPTH_UNIT * image[..., 0] / alpha.clip(_COVERED), 0)


def is_animation(path: Path) -> bool:
    """Any other name is a folder's, unless it asks for a kind of file that is not written."""
    if path.suffix.lower() in _OTHER_MEDIA and not path.is_dir():
        raise InputError(
            f"{path} cannot be written. Name a folder for PNG files, or a .gif, .webp or .mp4."
        )
    return path.suffix.lower() in _ANIMATIONS


def write_images(
    device: Device, film: Film, folder: Path, stems: Sequence[str] | None, overwrite: bool
) -> list[Path]:
    """Files are numbered where they have no stems, or their stems repeat."""
    if stems is None:
        stems = [f"{index:05}" for index in range(len(film.cameras))]
    elif len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{index:05}_{stem}" for index, stem in enumerate(stems)]
    endings = (".png", ".depth.png", ".depth.npy") if film.with_depth else (".png",)
    paths = [folder / f"{stem}{ending}" for stem in stems for ending in endings]
    for path in paths:
        require_free(path, overwrite)
    shading = _Shading()
    for stem, (picture, depth) in zip(stems, film.frames(device), strict=True):
        write_png(folder / f"{stem}.png", picture)
        if depth is not None:
            write_png(folder / f"{stem}.depth.png", shading.of(depth))
            with atomic_write(folder / f"{stem}.depth.npy") as file:
                np.save(file, depth)
    return paths


def write_animation(device: Device, film: Film, path: Path, fps: int, overwrite: bool) -> None:
    """Every frame is fitted into the first one's size. Depth is shown beside colour."""
    require_free(path, overwrite)
    width, height = film.cameras[0].width * (1 + film.with_depth), film.cameras[0].height
    if max(width, height) > _LONGEST_SIDE:
        raise InputError(
            f"{path} would be {width}×{height}, and an animation's longest side is "
            f"{_LONGEST_SIDE:,}. Write a folder of images, or smaller frames."
        )
    shading = _Shading()

    def frames(size: tuple[int, int]) -> Iterator[Image.Image]:
        for picture, depth in film.frames(device):
            if depth is not None:
                picture = np.hstack([picture, shading.of(depth)[..., None].repeat(3, axis=2)])
            yield ImageOps.pad(Image.fromarray(picture), size, color=film.background)

    if path.suffix.lower() == ".mp4":
        even = round_up(width, 2), round_up(height, 2)  # Players want colour at half size.
        _write_video(path, frames(even), even, fps)
        return
    if (pixels := width * height * len(film.cameras)) > MOST_HELD_PIXELS:
        raise InputError(
            f"{path} would have {pixels:,} pixels, and the limit is {MOST_HELD_PIXELS:,}. "
            "Write a .mp4, or fewer or smaller frames."
        )
    first, *rest = frames((width, height))
    with atomic_write(path) as file:
        timing = {"duration": round(1000 / fps), "loop": 0}
        first.save(file, path.suffix[1:].upper(), save_all=True, append_images=rest, **timing)


def _write_video(
    path: Path, frames: Iterable[Image.Image], size: tuple[int, int], fps: int
) -> None:
    with needing("photos", "Writing a .mp4"):
        import av

    with atomic_write(path) as file, av.open(file, "w", "mp4") as video:
        stream = video.add_stream("h264", fps, {"crf": "18"})
        stream.width, stream.height = size
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
        video.mux(stream.encode())


class _Shading:
    """Shows depth as grey, brighter when nearer, on one scale for a whole film."""

    def __init__(self) -> None:
        self._range: Array | None = None

    def of(self, depth: Array) -> Array:
        covered = depth > 0
        grey = np.zeros(depth.shape, np.uint8)
        if covered.any():
            nearness = 1 / depth[covered]
            if self._range is None:
                self._range = np.quantile(nearness, (0.01, 0.99)) * (0.9, 1.1)
            grey[covered] = np.interp(nearness, self._range, (32, 255))
        return grey
