"""PlayCanvas's `.sog`: a zip of `meta.json` and lossless WebP images with a pixel for each splat.

The zip is read in memory. Nothing is ever unpacked to disk.
"""

import io
import json
import math
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, BinaryIO

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from fucina.device.buffer import Array, ceil_div, round_up
from fucina.errors import FormatError, UnsupportedError
from fucina.progress import log
from fucina.sizes import format_bytes
from fucina.splat.codebooks import scalar_codebook, vector_codebook
from fucina.splat.formats import packing
from fucina.splat.formats.packing import LOG_SCALE_LIMIT, QUAT_LIMIT
from fucina.splat.splats import Splats
from fucina.version import VERSION as RELEASE

VERSION = 2
"""What is written, since more viewers read it. Version 3 is read too."""
MAX_UNPACKED_BYTES = 2 * 10**9
MAX_META_BYTES = 10**6

_META = "meta.json"
_FIRST_QUAT_TAG = 252
_OPAQUE_IN_VERSION_3 = 204
_ENTRIES_IN_A_ROW = 64
_MOST_ENTRIES = 65536
_SH_LIMIT = 100.0
_SPARE_PIXELS = 1 << 16  # An image may have this many more than twice what it needs.

_Triple = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
_Levels = Annotated[list[FiniteFloat], Field(min_length=1, max_length=256)]


class _Means(BaseModel):
    mins: _Triple
    maxs: _Triple
    files: tuple[str, str]


class _Plain(BaseModel):
    files: tuple[str]


class _Coded(_Plain):
    codebook: _Levels


class _Palette(BaseModel):
    count: int = Field(ge=0)
    bands: int = Field(ge=1)
    codebook: _Levels
    files: tuple[str, str]


class _Version(BaseModel):
    version: int = 1


class _Meta(_Version):
    count: int
    model: str = "default"
    means: _Means
    scales: _Coded
    quats: _Plain
    sh0: _Coded
    palette: _Palette | None = Field(None, alias="shN")


def write_sog(file: BinaryIO, splats: Splats) -> None:
    splats = packing.in_morton_order(splats)
    sh = splats.sh.clip(-_SH_LIMIT, _SH_LIMIT)
    meta: dict[str, Any] = {
        "version": VERSION,
        "asset": {"generator": f"fucina {RELEASE}"},
        "count": len(splats),
    }
    if splats.antialiased:
        meta["model"] = "antialiased"
    with zipfile.ZipFile(file, "w") as archive:
        writer = _Writer(archive, len(splats))
        meta["means"] = writer.means(splats.means)
        meta["scales"] = writer.scales(splats.scales)
        meta["quats"] = writer.quats(splats.quats)
        meta["sh0"] = writer.colours(sh[:, 0], splats.opacities)
        if sh.shape[1] > 1:
            meta["shN"] = writer.palette(sh[:, 1:])
        archive.writestr(zipfile.ZipInfo(_META), json.dumps(meta))


class _Writer:
    """Each method adds an attribute's images to the zip, and returns its part of `meta.json`."""

    def __init__(self, archive: zipfile.ZipFile, splats: int) -> None:
        self._archive, self._width = archive, round_up(math.isqrt(splats) + 1, 4)

    def means(self, means: Array) -> dict[str, Any]:
        places = np.sign(means) * np.log1p(abs(means), dtype=np.float64)
        bounded = places if len(places) else np.zeros((1, 3))
        low, high = bounded.min(axis=0), bounded.max(axis=0)
        codes = packing.to_codes(places, low, high, 65535)
        files = [self._add("means_l", codes & 255), self._add("means_u", codes >> 8)]
        return {"mins": low.tolist(), "maxs": high.tolist(), "files": files}

    def scales(self, scales: Array) -> dict[str, Any]:
        levels, codes = scalar_codebook(scales.clip(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT))
        return {"codebook": levels.tolist(), "files": [self._add("scales", codes)]}

    def quats(self, quats: Array) -> dict[str, Any]:
        largest, others = packing.smallest_three(packing.unit_quats(quats))
        codes = packing.to_codes(others, -QUAT_LIMIT, QUAT_LIMIT, 255)
        return {"files": [self._add("quats", np.c_[codes, _FIRST_QUAT_TAG + largest])]}

    def colours(self, constant: Array, opacities: Array) -> dict[str, Any]:
        levels, codes = scalar_codebook(constant)
        pixels = np.c_[codes, packing.alpha_bytes(opacities)]
        return {"codebook": levels.tolist(), "files": [self._add("sh0", pixels)]}

    def palette(self, higher: Array) -> dict[str, Any]:
        """The harmonics above degree 0 are clustered, and a splat has its cluster's label."""
        count, harmonics, _ = higher.shape
        size = min(max(count // 4, 1024), _MOST_ENTRIES)
        entries, labels = vector_codebook(higher.reshape(count, 3 * harmonics), size)
        levels, codes = scalar_codebook(entries.reshape(-1, 3))
        return {
            "count": len(entries),
            "bands": math.isqrt(harmonics + 1) - 1,
            "codebook": levels.tolist(),
            "files": [
                self._add("shN_centroids", codes, _ENTRIES_IN_A_ROW * harmonics),
                self._add("shN_labels", np.c_[labels & 255, labels >> 8]),
            ],
        }

    def _add(self, stem: str, pixels: Array, width: int | None = None) -> str:
        member = zipfile.ZipInfo(f"{stem}.webp")  # With no date, so equal splats give equal bytes.
        self._archive.writestr(member, _to_webp(pixels, width or self._width))
        return member.filename


def _to_webp(pixels: Array, width: int) -> bytes:
    """`pixels` is [N, channels], row by row."""
    count, channels = pixels.shape
    rgba = np.zeros((round_up(ceil_div(count, width) or 1, 4) * width, 4), np.uint8)
    rgba[:, 3] = 255
    rgba[:count, :channels] = pixels
    encoded = io.BytesIO()
    # Without `exact`, the colour of a transparent pixel is lost.
    Image.fromarray(rgba.reshape(-1, width, 4)).save(encoded, "WEBP", lossless=True, exact=True)
    return encoded.getvalue()


def read_sog(path: Path) -> Splats:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_members(path, archive)
                return _decode(path, archive, _read_meta(path, archive))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, [_META, *fault["loc"]]))
            raise FormatError(f"{path} is damaged at {place}: {fault['msg']}.") from error
        except (
            *(zipfile.BadZipFile, zlib.error, Image.DecompressionBombError),
            *(EOFError, LookupError, OSError, RuntimeError, ValueError),
        ) as error:
            raise FormatError(f"{path} is cut off or damaged: {error}.") from error


def _check_members(path: Path, archive: zipfile.ZipFile) -> None:
    """`zipfile` inflates no more of a member than the size that is listed for it."""
    for member in archive.infolist():
        name = PureWindowsPath(member.filename)  # Either kind of slash parts it.
        if name.anchor or ".." in name.parts:
            raise FormatError(f"{path} holds {member.filename!r}, which is outside its folder.")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(f"{path} is zipped by a method other than deflate.")
    total = sum(member.file_size for member in archive.infolist())
    for what, size, limit in (
        (path, total, MAX_UNPACKED_BYTES),
        (f"The {_META} of {path}", archive.getinfo(_META).file_size, MAX_META_BYTES),
    ):
        if size > limit:
            raise FormatError(
                f"{what} unpacks to {format_bytes(size)}, and the limit is {format_bytes(limit)}."
            )


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size + 1)


def _read_meta(path: Path, archive: zipfile.ZipFile) -> _Meta:
    text = _read_member(archive, _META).decode("utf-8-sig")
    if (version := _Version.model_validate_json(text).version) not in (2, 3):
        raise UnsupportedError(
            f"{path} is a .sog of version {version}. This release reads 2 and 3."
        )
    meta = _Meta.model_validate_json(text)
    degree = meta.palette.bands if meta.palette else 0
    if degree > 3:
        raise UnsupportedError(f"{path} has harmonics of degree {degree}, past 3.")
    packing.require_count(path, meta.count, (degree + 1) ** 2)
    packing.require_count(path, meta.palette.count if meta.palette else 0, (degree + 1) ** 2)
    return meta


def _read_pixels(archive: zipfile.ZipFile, name: str, count: int) -> Array:
    """Return the first `count` pixels of an image, row by row: [count, 4]."""
    with Image.open(io.BytesIO(_read_member(archive, name)), formats=["WEBP"]) as image:
        if not count <= image.width * image.height <= 2 * count + _SPARE_PIXELS:
            raise ValueError(f"{name} is {image.width}×{image.height}, for {count:,} pixels")
        return np.asarray(image.convert("RGBA")).reshape(-1, 4)[:count]


def _decode(path: Path, archive: zipfile.ZipFile, meta: _Meta) -> Splats:
    names = (*meta.means.files, *meta.scales.files, *meta.quats.files, *meta.sh0.files)
    low, high, scales, rotations, rgba = (_read_pixels(archive, n, meta.count) for n in names)
    codes = low[:, :3] + 256.0 * high[:, :3]
    places = packing.from_codes(codes, meta.means.mins, meta.means.maxs, 65535)
    if meta.version == 2:
        others = packing.from_codes(rotations[:, :3], -QUAT_LIMIT, QUAT_LIMIT, 255)
        quats = packing.from_smallest_three(rotations[:, 3] - _FIRST_QUAT_TAG, others)
        alphas = rgba[:, 3] / 255
    else:
        turns = (rotations[:, :3] - 128.0) / 254  # Along the axis, in whole turns.
        angles = np.linalg.norm(turns, axis=1, keepdims=True)
        quats = np.hstack([np.cos(np.pi * angles), np.pi * np.sinc(angles) * turns])
        alphas = np.square(rgba[:, 3] / _OPAQUE_IN_VERSION_3)
        if too_opaque := np.count_nonzero(alphas > 1):
            log.warning("%d splats of %s have an opacity over 1, and now 1.", too_opaque, path)
    sh = [np.array(meta.sh0.codebook, np.float32)[rgba[:, None, :3]]]
    if palette := meta.palette:
        rest = (palette.bands + 1) ** 2 - 1
        entries = _read_pixels(archive, palette.files[0], palette.count * rest)[:, :3]
        label_bytes = _read_pixels(archive, palette.files[1], meta.count)
        labels: Array = label_bytes[:, :3] @ (1, 1 << 8, 1 << 16 if meta.version == 3 else 0)
        sh.append(np.array(palette.codebook, np.float32)[entries].reshape(-1, rest, 3)[labels])
    return Splats(
        np.sign(places) * np.expm1(abs(places)),
        np.array(meta.scales.codebook)[scales[:, :3]],
        quats,
        packing.logits_of(alphas),
        np.concatenate(sh, axis=1),
        antialiased=meta.model == "antialiased",
    )
