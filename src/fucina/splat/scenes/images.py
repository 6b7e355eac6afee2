"""Find the photographs that a scene names, and read them."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fucina.device.buffer import Array
from fucina.errors import FormatError
from fucina.splat.camera import Camera
from fucina.splat.scenes.scene import View
from fucina.storage import atomic_write

_SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP")
_QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.


@dataclass(frozen=True)
class Photo:
    path: Path
    width: int
    height: int
    turned: bool
    """Whether its EXIF orientation swaps those two."""

    def view(self, camera: Camera) -> View:
        """Pair the photograph with a camera that was solved at this or another size."""
        if _same_shape(self.width, self.height, camera):
            return View(self.path, camera.resized(self.width, self.height))
        if self.turned and _same_shape(self.height, self.width, camera):
            return View(self.path, camera.resized(self.height, self.width), upright=True)
        raise FormatError(
            f"{self.path} is {self.width}×{self.height}, which is not the shape of its camera, "
            f"{camera.width}×{camera.height}. Was it cropped or turned after the poses were solved?"
        )


def _same_shape(width: int, height: int, camera: Camera) -> bool:
    """Resizing may round each side by a pixel; a codec may trim a few more."""
    x, y = width / camera.width, height / camera.height
    return abs(x - y) <= 0.02 * x + 1 / camera.width + 1 / camera.height


class PhotoFinder:
    """Finds files as people's tools name them: in any case, with backslashes, with no suffix."""

    def __init__(self) -> None:
        self.missing: list[Path] = []
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, folder: Path, name: str) -> Photo | None:
        wanted = folder / name.replace("\\", "/")
        for suffix in _SUFFIXES:
            path = self._locate(Path(f"{wanted}{suffix}"))
            if path and path.is_file():
                with _opened(path) as image:
                    # A PNG's EXIF may follow its pixels, and looking for it would decode them all.
                    exif = (
                        image.getexif() if image.format != "PNG" or "exif" in image.info else None
                    )
                    turned = bool(exif and exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS)
                    return Photo(path, image.width, image.height, turned)
        self.missing.append(wanted)
        return None

    def _locate(self, path: Path) -> Path | None:
        try:
            if path.exists():
                return path
            folder = self._locate(path.parent) if path.parent != path else None
            if folder is None:
                return None
            if folder not in self._listings:
                self._listings[folder] = {_folded(p.name): p for p in sorted(folder.iterdir())}
        except (OSError, ValueError):  # No file can have this name.
            return None
        return self._listings[folder].get(_folded(path.name))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_pixels(view: View, width: int, height: int) -> Array:
    """Return a photograph at a size, as uint8 [height, width, 4], not premultiplied."""
    with _opened(view.path) as file:
        image = ImageOps.exif_transpose(file) if view.upright else file
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to 255.
            image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if image.size != (width, height):
            divides = not (image.width % width or image.height % height)
            kernel = Image.Resampling.BOX if divides else Image.Resampling.BICUBIC
            image = image.resize((width, height), kernel)
        return np.asarray(image.convert("RGBA"))


def write_png(path: Path, pixels: Array) -> None:
    with atomic_write(path) as file:
        Image.fromarray(pixels).save(file, "PNG")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FormatError(f"{path} could not be read as an image: {error}") from error
