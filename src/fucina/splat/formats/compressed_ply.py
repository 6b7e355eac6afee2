"""PlayCanvas's `.compressed.ply`: four words a splat, within the bounds of its chunk of 256."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from plyfile import PlyData

from fucina.device.buffer import Array, ceil_div
from fucina.errors import FormatError
from fucina.splat.formats import packing, ply
from fucina.splat.formats.packing import LOG_SCALE_LIMIT, QUAT_LIMIT
from fucina.splat.splats import SH_0, Splats

_CHUNK = 256
_WORDS = ("packed_position", "packed_rotation", "packed_scale", "packed_color")
_POSITION_BOUNDS, _SCALE_BOUNDS, _COLOUR_BOUNDS = (
    [f"{end}_{name}" for end in ("min", "max") for name in names]
    for names in ("xyz", ("scale_x", "scale_y", "scale_z"), "rgb")
)
_VECTOR_BITS, _QUAT_BITS, _COLOUR_BITS = (11, 10, 11), (2, 10, 10, 10), (8, 8, 8, 8)
_VECTOR_TOPS = packing.tops(_VECTOR_BITS)
_SH_LIMIT = 4
# A byte stands for the middle of its step, but for the two at the ends.
_SH_VALUES = np.array([-128, *np.arange(-126.5, 127), 128], np.float32) * (_SH_LIMIT / 128)


def is_compressed(data: PlyData) -> bool:
    return "vertex" in data and _WORDS[0] in data["vertex"]


def write_compressed_ply(file: BinaryIO, splats: Splats) -> None:
    splats = packing.in_morton_order(splats)
    scales = splats.scales.clip(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)
    position_bounds, position_codes = _within_chunks(splats.means, _VECTOR_TOPS)
    scale_bounds, scale_codes = _within_chunks(scales, _VECTOR_TOPS)
    colour_bounds, colour_codes = _within_chunks(0.5 + SH_0 * splats.sh[:, 0], np.array(255))
    largest, others = packing.smallest_three(packing.unit_quats(splats.quats))
    quat_codes = packing.to_codes(others, -QUAT_LIMIT, QUAT_LIMIT, 1023)
    alphas = packing.alpha_bytes(splats.opacities)
    words = [
        packing.join_bits(position_codes, _VECTOR_BITS),
        packing.join_bits(np.column_stack([largest, quat_codes]), _QUAT_BITS),
        packing.join_bits(scale_codes, _VECTOR_BITS),
        packing.join_bits(np.column_stack([colour_codes, alphas]), _COLOUR_BITS),
    ]
    bounds = np.hstack([position_bounds, scale_bounds, colour_bounds])
    elements = [
        ply.element("chunk", _POSITION_BOUNDS + _SCALE_BOUNDS + _COLOUR_BOUNDS, bounds),
        ply.element("vertex", _WORDS, np.column_stack(words)),
    ]
    rest = ply.flat_rest(splats)
    if rest.shape[1]:
        steps = rest.clip(-_SH_LIMIT, _SH_LIMIT) * (128 / _SH_LIMIT) + 128
        names = [f"f_rest_{index}" for index in range(rest.shape[1])]
        elements.append(ply.element("sh", names, steps.clip(max=255).astype(np.uint8)))
    comments = [ply.ANTIALIASED] if splats.antialiased else []
    PlyData(elements, byte_order="<", comments=comments).write(file)


def _within_chunks(values: Array, top: Array) -> tuple[Array, Array]:
    """Return each chunk's least and greatest values [chunks, 6], and codes between them."""
    starts = np.arange(0, len(values), _CHUNK)
    bounds = np.hstack([end.reduceat(values, starts) for end in (np.minimum, np.maximum)])
    return bounds, packing.to_codes(values, *_by_splat(bounds, len(values)), top)


def _by_splat(bounds: Array, count: int) -> tuple[Array, Array]:
    spread = bounds.repeat(_CHUNK, axis=0)[:count]
    return spread[:, :3], spread[:, 3:]


def read_compressed_ply(path: Path, data: PlyData) -> Splats:
    chunks, vertices = (ply.rows(path, data, name) for name in ("chunk", "vertex"))
    count, harmonics = len(vertices), data["sh"].data if "sh" in data else vertices
    if len(chunks) != ceil_div(count, _CHUNK) or len(harmonics) != count:
        raise FormatError(f"{path} is damaged: its other elements do not fit its {count:,} splats.")

    def within(names: list[str], codes: Array, top: Array | int) -> Array:
        return packing.from_codes(codes, *_by_splat(ply.columns(path, chunks, names), count), top)

    positions, quats, scales, rgba = map(
        packing.split_bits,
        ply.columns(path, vertices, _WORDS, np.uint32).T,
        (_VECTOR_BITS, _QUAT_BITS, _VECTOR_BITS, _COLOUR_BITS),
    )
    has_bounds = _COLOUR_BOUNDS[0] in data["chunk"]  # Early files have none for colours.
    colours = within(_COLOUR_BOUNDS, rgba[:, :3], 255) if has_bounds else rgba[:, :3] / 255
    others = packing.from_codes(quats[:, 1:], -QUAT_LIMIT, QUAT_LIMIT, 1023)
    rest = _SH_VALUES[ply.read_rest(path, harmonics).astype(np.uint8)]
    return Splats(
        within(_POSITION_BOUNDS, positions, _VECTOR_TOPS),
        within(_SCALE_BOUNDS, scales, _VECTOR_TOPS),
        packing.from_smallest_three(quats[:, 0], others),
        packing.logits_of(rgba[:, 3] / 255),
        np.concatenate([(colours[:, None] - 0.5) / SH_0, rest], axis=1, dtype=np.float32),
        antialiased=ply.is_antialiased(data),
    )
