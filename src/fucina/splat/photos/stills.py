"""A phone's photographs as working copies: upright, shrunk, and with no record of their place."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from pathlib import Path

import pillow_heif
from PIL import ExifTags, Image, ImageOps

from fucina.device.host import usable_cores
from fucina.progress import progress
from fucina.splat.scenes.images import FORMATS, in_8_bits, opened

_MOST_THREADS = 8  # Each holds a whole decoded photograph.
_CAMERA_TAGS = (ExifTags.Base.Make, ExifTags.Base.Model)
_LENS_TAGS = (ExifTags.Base.FocalLength, ExifTags.Base.FocalLengthIn35mmFilm)


def write_upright(files: Sequence[Path], folder: Path, max_resolution: int) -> list[list[str]]:
    """Return the copies' names, in a list for each camera and zoom."""
    pillow_heif.register_heif_opener()

    def copy(index: int, path: Path) -> tuple[Hashable, str]:
        with opened(path, (*FORMATS, "HEIF")) as file:
            exif, image = _optics(file.getexif()), in_8_bits(ImageOps.exif_transpose(file))
        # COLMAP's lists of names are parted by spaces.
        stem = re.sub(r"[^\w-]+", "_", path.stem, flags=re.ASCII)[:60]
        name = write_copy(image, folder, f"{index:05}_{stem}", max_resolution, exif)
        return (image.size, exif), name

    groups = defaultdict(list)
    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
    with pool, progress("Reading photographs", len(files)) as advance:
        for optics, name in pool.map(copy, range(len(files)), files):
            groups[optics].append(name)
            advance(1)
    return list(groups.values())


def write_copy(
    image: Image.Image, folder: Path, stem: str, max_resolution: int, exif: bytes = b""
) -> str:
    """Write a JPEG, or a PNG if the image has transparency, and return the file's name."""
    if (excess := max(image.size) / max_resolution) > 1:
        width, height = (max(round(side / excess), 1) for side in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS)
    if image.mode == "RGBA" and image.getchannel("A").getextrema() != (255, 255):
        image.save(path := folder / f"{stem}.png", exif=exif)
    else:
        path = folder / f"{stem}.jpg"
        image.convert("RGB").save(path, quality=97, subsampling=0, exif=exif, xmp=b"")
    return path.name


def _optics(exif: Image.Exif) -> bytes:
    """Return the tags that give the solver a focal length to start from."""
    kept, lens = Image.Exif(), exif.get_ifd(ExifTags.IFD.Exif)
    kept.update({tag: exif[tag] for tag in _CAMERA_TAGS if isinstance(exif.get(tag), str)})
    if lengths := {tag: lens[tag] for tag in _LENS_TAGS if _is_length(lens.get(tag))}:
        kept[ExifTags.IFD.Exif] = lengths
    return kept.tobytes()


def _is_length(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < 10_000
