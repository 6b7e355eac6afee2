"""`.ply` files: splats in the layout of Inria's trainer, and plain point clouds."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured
from numpy.typing import DTypeLike
from plyfile import PlyData, PlyElement, PlyParseError

from fucina.device.buffer import Array
from fucina.errors import FormatError, StorageError, UnsupportedError
from fucina.splat.formats.packing import LOG_SCALE_LIMIT
from fucina.splat.splats import HARMONIC_COUNTS, Splats

MAX_HEADER_BYTES = 1 << 16
ANTIALIASED = "SplatRenderMode: mip"
"""The comment that Brush and PlayCanvas put in the header."""
_ANTIALIASED_BY_POSTSHOT = "postshot.anti_aliasing=1"

_POSITION = ("x", "y", "z")
_NORMAL = ("nx", "ny", "nz")
_COLOUR = ("red", "green", "blue")


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


def write_ply(file: BinaryIO, splats: Splats) -> None:
    """Some viewers fail on a comment in the header, so it cannot mention anti-aliasing."""
    rest = flat_rest(splats)
    names = [
        *(*_POSITION, *_NORMAL, *_numbered("f_dc", 3), *_numbered("f_rest", rest.shape[1])),
        *("opacity", *_numbered("scale", 3), *_numbered("rot", 4)),
    ]
    table = np.column_stack(
        [
            splats.means,
            np.zeros_like(splats.means),
            splats.sh[:, 0],
            rest,
            splats.opacities,
            splats.scales,
            splats.quats,
        ]
    )
    PlyData([element("vertex", names, table)], byte_order="<").write(file)


def read_ply(path: Path, ply: PlyData) -> Splats:
    vertices = rows(path, ply, "vertex")
    names = vertices.dtype.names or ()
    if "opacity" not in names and "scale_0" not in names:
        raise FormatError(f"{path} is a plain point cloud: it has no scales or opacities.")
    logits = columns(path, vertices, ["opacity"])[:, 0]
    colours = columns(path, vertices, _numbered("f_dc", 3))
    scales = columns(path, vertices, _numbered("scale", 3))
    # Some tools write infinities for a flat splat's thickness, and an opacity of exactly 0 or 1.
    return Splats(
        columns(path, vertices, _POSITION),
        np.where(np.isneginf(scales), -LOG_SCALE_LIMIT, scales),
        columns(path, vertices, _numbered("rot", 4)),
        np.nan_to_num(logits, nan=np.nan, posinf=40, neginf=-40),
        np.concatenate([colours[:, None], read_rest(path, vertices)], axis=1),
        antialiased=is_antialiased(ply),
    )


def flat_rest(splats: Splats) -> Array:
    """Return the harmonics above degree 0 as the `f_rest` columns: all of red comes first."""
    count, harmonics, _ = splats.sh.shape
    return splats.sh[:, 1:].transpose(0, 2, 1).reshape(count, 3 * (harmonics - 1))


def read_rest(path: Path, table: Array) -> Array:
    """Return the `f_rest` columns as [N, 0, 3, 8 or 15, 3]."""
    rest = sum(name.startswith("f_rest_") for name in table.dtype.names or ())
    if rest % 3 or rest // 3 + 1 not in HARMONIC_COUNTS:
        raise UnsupportedError(
            f"{path} has {rest} f_rest properties; harmonics to degree 3 have 0, 9, 24 or 45."
        )
    if not rest:
        return np.zeros((len(table), 0, 3), np.float32)
    flat = columns(path, table, _numbered("f_rest", rest))
    return flat.reshape(len(table), 3, rest // 3).transpose(0, 2, 1)


def is_antialiased(ply: PlyData) -> bool:
    comments = [*ply.comments, *(comment for part in ply for comment in part.comments)]
    marks = (ANTIALIASED.lower(), _ANTIALIASED_BY_POSTSHOT)
    return any(comment.strip().lower() in marks for comment in comments)


def read_point_cloud(path: Path) -> tuple[Array, Array]:
    """Return positions [N, 3], and colours [N, 3] from 0 to 1: grey where the file has none."""
    vertices = rows(path, open_ply(path), "vertex")
    positions = columns(path, vertices, _POSITION)
    if not set(_COLOUR) <= set(vertices.dtype.names or ()):
        return positions, np.full_like(positions, 0.5)
    stored = vertices.dtype["red"]
    white = np.iinfo(stored).max if stored.kind == "u" else 1
    return positions, columns(path, vertices, _COLOUR) / white


def element(name: str, properties: Sequence[str], table: Array) -> PlyElement:
    record = np.dtype([(column, table.dtype) for column in properties])
    return PlyElement.describe(unstructured_to_structured(table, record), name)


def rows(path: Path, ply: PlyData, name: str) -> Array:
    if name not in ply:
        raise FormatError(f"{path} has no {name} element.")
    table: Array = ply[name].data
    return table


def columns(path: Path, table: Array, names: Sequence[str], dtype: DTypeLike = np.float32) -> Array:
    for name in names:
        if name not in (table.dtype.names or ()) or table.dtype[name].kind not in "fiu":
            raise FormatError(f"{path} lacks the number {name}.")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(structured_to_unstructured(table[list(names)], np.dtype(dtype)))


class _AsciiHeader(io.BufferedReader):
    """plyfile takes only ASCII, and tools put the names of files and people in comments."""

    header_bytes = 0

    def read(self, size: int | None = -1, /) -> bytes:
        in_header, content = self.tell() < self.header_bytes, super().read(size)
        return re.sub(rb"[\x80-\xff]", b"?", content) if in_header else content


def open_ply(path: Path) -> PlyData:
    try:
        with _AsciiHeader(io.FileIO(path)) as file:
            start, size = file.read(MAX_HEADER_BYTES), file.seek(0, io.SEEK_END)
            file.header_bytes = len(_checked_header(path, start, size))
            file.seek(0)
            return PlyData.read(file)
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    except (PlyParseError, ValueError, OverflowError) as error:
        raise FormatError(f"{path} is cut off or damaged: {error}.") from error


def _checked_header(path: Path, start: bytes, size: int) -> bytes:
    """Refuse, before anything is allocated, a header that promises more than the file holds."""
    header, end, _ = start.partition(b"end_header")
    if not header.startswith(b"ply"):
        raise FormatError(f"{path} is not a .ply file.")
    if not end:
        raise FormatError(f"{path} has no end to its header within {MAX_HEADER_BYTES:,} bytes.")
    count = values = 0
    for words in map(bytes.split, header.splitlines()):
        if len(words) == 3 and words[0] == b"element" and words[2].isdigit():
            count = int(words[2][:30])
        if words[:1] in ([b"property"], [b"element"]):
            values += count
    # A value takes a byte or more. Rows count too, in case they have no properties.
    if values > 2 * size:
        raise FormatError(
            f"{path} is cut off: its {size:,} bytes cannot hold what its header lists."
        )
    return header
