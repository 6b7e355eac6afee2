"""Find the photographs that a scene names, and read them."""

import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fucina.device.buffer import Array
from fucina.device.host import usable_cores
from fucina.errors import FormatError
from fucina.splat.camera import Camera
from fucina.splat.scenes.lens import Distortion, Intrinsics, Lens, pinhole_within, undistort
from fucina.splat.scenes.scene import View
from fucina.storage import atomic_write

_SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP")
_QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_WHOLLY_KEPT = 250  # Of 255, after resampling a mask.
_MOST_READERS = 16  # Each holds a whole decoded photograph.


@dataclass(frozen=True)
class Photo:
    path: Path
    width: int
    height: int
    turned: bool
    """Whether its EXIF orientation swaps those two."""

    def view(self, camera: Camera, distortion: Distortion, mask: "Photo | None") -> View:
        """Pair the photograph with a camera that was solved at this or another size."""
        upright = self.turned and not _same_shape(self.width, self.height, camera)
        size = (self.height, self.width) if upright else (self.width, self.height)
        self._require_shape(size, camera)
        if mask:
            mask._require_shape((mask.width, mask.height), camera)
        camera = camera.resized(*size)
        lens = Lens(Intrinsics.of(camera), distortion) if distortion else None
        if lens:
            camera = replace(camera, **pinhole_within(lens)._asdict())
        return View(self.path, camera, upright, lens, mask.path if mask else None)

    def _require_shape(self, size: tuple[int, int], camera: Camera) -> None:
        if not _same_shape(*size, camera):
            raise FormatError(
                f"{self.path} is {self.width}×{self.height}, which is not the shape of its "
                f"camera, {camera.width}×{camera.height}. Was it cropped or turned after the "
                "poses were solved?"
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
        """Return a photograph, or note that it is missing."""
        photo = self.look_for(folder, name)
        if photo is None:
            self.missing.append(folder / name.replace("\\", "/"))
        return photo

    def look_for(self, folder: Path, name: str) -> Photo | None:
        wanted = self._place(folder, name)
        for suffix in _SUFFIXES:
            path = self.locate(Path(f"{wanted}{suffix}"))
            if path and path.is_file():
                with opened(path) as image:
                    return Photo(path, image.width, image.height, _is_turned(image))
        return None

    def _place(self, folder: Path, name: str) -> Path:
        """An absolute name may be another machine's. Then its last folders are in `folder`."""
        places, written = [folder / name.replace("\\", "/")], PureWindowsPath(name)
        if written.anchor:
            parts = written.parts
            places += [folder.joinpath(*parts[first:]) for first in range(1, len(parts) - 1)]
        return next((place for place in places if self.locate(place.parent)), places[0])

    def locate(self, path: Path) -> Path | None:
        """Return a file or a folder as its name is spelt on this disk."""
        try:
            if path.exists():
                return path
            folder = self.locate(path.parent) if path.parent != path else None
            if folder is None:
                return None
            if folder not in self._listings:
                self._listings[folder] = {_folded(p.name): p for p in sorted(folder.iterdir())}
        except (OSError, ValueError):  # No file can have this name.
            return None
        return self._listings[folder].get(_folded(path.name))


def _is_turned(image: Image.Image) -> bool:
    if image.format == "PNG" and "exif" not in image.info:
        return False  # Its EXIF may follow its pixels, and looking for it would decode them all.
    return image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_pixels(view: View) -> Array:
    """Return a photograph as its camera sees it: uint8 [height, width, 4], not premultiplied."""
    pinhole, size = Intrinsics.of(view.camera), _size_to_read(view)
    with opened(view.path) as file:
        if not (file.width % 8 or file.height % 8):  # Then a JPEG decodes smaller with no margin.
            file.draft(None, size[::-1] if view.upright else size)
        image = _resized(in_8_bits(ImageOps.exif_transpose(file) if view.upright else file), size)
    if view.lens:
        # Premultiplied, so that no hidden colour shows.
        mode = "RGBa" if image.mode == "RGBA" else "RGB"
        pixels = undistort(np.asarray(image.convert(mode)), view.lens, pinhole)
        image = Image.frombytes(mode, (pinhole.width, pinhole.height), pixels.tobytes())
    return np.asarray(image.convert("RGBA"))


def read_views(views: Sequence[View]) -> Iterator[Array]:
    """Yield each view's pixels, decoding a few side by side."""
    threads = reader_threads()
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(views), 4 * threads):
            yield from pool.map(read_pixels, views[first : first + 4 * threads])


def reader_threads() -> int:
    return min(usable_cores(), _MOST_READERS)


def read_mask(view: View) -> Array:
    """Tell, as bool [height, width], which of `read_pixels` hold nothing that is to be ignored."""
    if view.mask is None:
        return np.ones((view.camera.height, view.camera.width), bool)
    with opened(view.mask) as file:
        if file.has_transparency_data:
            levels = np.asarray(file.convert("RGBA").convert("RGBa"))[..., :3].max(axis=2)
        else:
            levels = np.asarray(file if file.mode.startswith("I") else file.convert("L"))
    # Masks come as 0 and 1, as 0 and 255, and with a JPEG's noise.
    kept = Image.fromarray(levels > levels.max() / 2).convert("L")
    shares = np.asarray(_resized(kept, _size_to_read(view)))
    if view.lens:
        shares = undistort(shares[..., None], view.lens, Intrinsics.of(view.camera))[..., 0]
    return shares >= _WHOLLY_KEPT


def in_8_bits(image: Image.Image) -> Image.Image:
    """Return an image of any mode as RGB, or as RGBA if it has transparency."""
    if image.mode[0] in "IF":  # Pillow would clip 16-bit grey to 255, and floats to 0 or 1.
        levels = np.nan_to_num(np.asarray(image)) / (1 / 255 if image.mode == "F" else 257)
        image = Image.fromarray(np.rint(levels).clip(0, 255).astype(np.uint8))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _size_to_read(view: View) -> tuple[int, int]:
    """Return the size that a file is brought to, before any distortion is taken out of it."""
    if view.lens:
        return view.lens.size_for(Intrinsics.of(view.camera))
    return view.camera.width, view.camera.height


def _resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    if image.size == size:
        return image
    divides = not (image.width % size[0] or image.height % size[1])
    return image.resize(size, Image.Resampling.BOX if divides else Image.Resampling.BICUBIC)


def write_png(path: Path, pixels: Array) -> None:
    with atomic_write(path) as file:
        Image.fromarray(pixels).save(file, "PNG")


@contextmanager
def opened(path: Path, formats: tuple[str, ...] = FORMATS) -> Iterator[Image.Image]:
    """Open an image. What goes wrong in decoding it is an error that names the file."""
    try:
        with Image.open(path, formats=formats) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise FormatError(f"{path} could not be read as an image: {error}") from error
