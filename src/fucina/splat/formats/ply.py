"""`.ply` files: splats in the layout of Inria's trainer, and plain point clouds."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured
from plyfile import PlyData, PlyElement, PlyParseError

from fucina.device.buffer import Array
from fucina.errors import FormatError, StorageError, UnsupportedError
from fucina.progress import log
from fucina.splat.splats import HARMONIC_COUNTS, Splats
from fucina.storage import atomic_write

MAX_HEADER_BYTES = 1 << 16

_POSITION = ("x", "y", "z")
_NORMAL = ("nx", "ny", "nz")
_COLOUR = ("red", "green", "blue")


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


def write_ply(path: Path, splats: Splats) -> None:
    """Write the splats whose values are all finite."""
    if not (finite := splats.finite()).all():
        log.warning("Left out %d splats that hold NaN or infinity.", (~finite).sum())
        splats = splats.select(finite)
    count, harmonics, _ = splats.sh.shape
    rest = 3 * (harmonics - 1)
    names = [
        *(*_POSITION, *_NORMAL, *_numbered("f_dc", 3), *_numbered("f_rest", rest)),
        *("opacity", *_numbered("scale", 3), *_numbered("rot", 4)),
    ]
    table = np.column_stack(
        [
            splats.means,
            np.zeros_like(splats.means),
            splats.sh[:, 0],
            splats.sh[:, 1:].transpose(0, 2, 1).reshape(count, rest),  # All of red comes first.
            splats.opacities,
            splats.scales,
            splats.quats,
        ]
    )
    vertices = unstructured_to_structured(table, np.dtype([(name, "<f4") for name in names]))
    with atomic_write(path) as file:
        PlyData([PlyElement.describe(vertices, "vertex")], byte_order="<").write(file)


def read_ply(path: Path) -> Splats:
    vertices = _read_vertices(path)
    names = vertices.dtype.names or ()
    if "packed_position" in names:
        raise UnsupportedError(f"{path} is a compressed .ply. Convert it to a plain one first.")
    if "opacity" not in names and "scale_0" not in names:
        raise FormatError(f"{path} is a plain point cloud: it has no scales or opacities.")
    rest = sum(name.startswith("f_rest_") for name in names)
    if rest % 3 or rest // 3 + 1 not in HARMONIC_COUNTS:
        raise UnsupportedError(
            f"{path} has {rest} f_rest properties; harmonics to degree 3 have 0, 9, 24 or 45."
        )
    colours = _columns(path, vertices, _numbered("f_dc", 3) + _numbered("f_rest", rest))
    higher = colours[:, 3:].reshape(len(vertices), 3, rest // 3).transpose(0, 2, 1)
    return Splats(
        _columns(path, vertices, _POSITION),
        _columns(path, vertices, _numbered("scale", 3)),
        _columns(path, vertices, _numbered("rot", 4)),
        # Some tools write an infinite logit for an opacity of exactly 0 or 1.
        np.nan_to_num(
            _columns(path, vertices, ["opacity"])[:, 0], nan=np.nan, posinf=40, neginf=-40
        ),
        np.concatenate([colours[:, None, :3], higher], axis=1),
    )


def read_point_cloud(path: Path) -> tuple[Array, Array]:
    """Return positions [N, 3], and colours [N, 3] from 0 to 1: grey where the file has none."""
    vertices = _read_vertices(path)
    positions = _columns(path, vertices, _POSITION)
    if not set(_COLOUR) <= set(vertices.dtype.names or ()):
        return positions, np.full_like(positions, 0.5)
    kind = vertices.dtype["red"]
    return positions, _columns(path, vertices, _COLOUR) / (
        np.iinfo(kind).max if kind.kind == "u" else 1
    )


def _columns(path: Path, vertices: Array, names: Sequence[str]) -> Array:
    for name in names:
        if name not in (vertices.dtype.names or ()) or vertices.dtype[name].kind not in "fiu":
            raise FormatError(f"{path} lacks the number {name} in its vertices.")
    with np.errstate(over="ignore"):
        return np.array(structured_to_unstructured(vertices[list(names)], np.dtype(np.float32)))


def _read_vertices(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            _check_header(path, file.read(MAX_HEADER_BYTES), file.seek(0, io.SEEK_END))
            file.seek(0)
            vertices: Array = PlyData.read(file)["vertex"].data
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    except KeyError as error:
        raise FormatError(f"{path} has no vertices.") from error
    except (PlyParseError, ValueError, OverflowError) as error:
        raise FormatError(f"{path} is cut off or damaged: {error}.") from error
    return vertices


def _check_header(path: Path, start: bytes, size: int) -> None:
    """Refuse, before anything is allocated, a header that promises more than the file holds."""
    header, end, _ = start.partition(b"end_header")
    if not header.startswith(b"ply"):
        raise FormatError(f"{path} is not a .ply file.")
    if not end:
        raise FormatError(f"{path} has no end to its header within {MAX_HEADER_BYTES:,} bytes.")
    rows = values = 0
    for words in map(bytes.split, header.splitlines()):
        if len(words) == 3 and words[0] == b"element" and words[2].isdigit():
            rows = int(words[2][:30])
        values += rows * (words[:1] in ([b"property"], [b"element"]))
    if values > 2 * size:
        raise FormatError(
            f"{path} is cut off: its {size:,} bytes cannot hold what its header lists."
        )
