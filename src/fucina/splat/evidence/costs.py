"""The least that each kernel of a step must move and compute, for profiles.

Bytes count each element that a kernel needs once. Operations are counted from the sources and
rounded, with an exponential or a root as one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fucina.device import Device, Launch
from fucina.device.buffer import Array, ceil_div
from fucina.evidence.workload import Cost
from fucina.splat.camera import Camera
from fucina.splat.kernels import layout
from fucina.splat.kernels.canvas import Canvas
from fucina.splat.renderer import Renderer

_SAMPLED_PIXELS = 512
_PARAMETERS, _MOMENTS = 4 * layout.PARAMETER_ROWS, 4 * layout.MOMENT_ROWS
_STATISTICS, _SUMS = 4 * layout.STATISTICS_ROWS, layout.SUMS.itemsize
_BLUR = 2 * 11 * 2  # Of one map at one pixel: two passes of 11 multiply-adds.


class Load(NamedTuple):
    """How much there is to draw in a mean step."""

    pixels: float
    shown: float
    """Splats that reach a tile."""
    pairs: float
    hits: float
    """Pairs of a pixel and a splat that adds to it, estimated from a sample of the pixels."""


def measure_load(device: Device, renderer: Renderer, cameras: Sequence[Camera]) -> Load:
    random, loads = np.random.default_rng(0), []
    for camera in cameras:
        renderer.render(camera)
        pipeline = renderer.pipeline
        starts, footprints = device.read(pipeline.tile_starts), device.read(pipeline.footprints)
        listed = device.read(pipeline.lists.sorted.values[: starts[-1]])
        shapes, hits = pipeline.canvas.launcher.shapes, 0
        across = ceil_div(camera.width, shapes.tile_width)
        for x, y in random.integers((camera.width, camera.height), size=(_SAMPLED_PIXELS, 2)):
            tile = y // shapes.tile_height * across + x // shapes.tile_width
            hits += _hits(footprints[listed[starts[tile] : starts[tile + 1]]], x + 0.5, y + 0.5)
        pixels, shown = camera.width * camera.height, np.count_nonzero(np.bincount(listed))
        loads.append((pixels, shown, len(listed), hits * pixels / _SAMPLED_PIXELS))
    return Load(*np.array(loads).mean(axis=0).tolist())


def _hits(f: Array, x: float, y: float) -> int:
    """Count the footprints `f`, nearest first, that add to one pixel."""
    dx = x - f["x"]
    dl = y - f["y"] - f["slope"] * dx
    alphas = np.exp2(f["level"] + f["falloff_x"] * dx**2 + f["falloff_line"] * dl**2)
    alphas = np.minimum(alphas[alphas >= 1 / 255], 0.999)
    return int(np.count_nonzero(np.cumprod(1 - alphas) > 1e-4))


def cost_of(launch: Launch, canvas: Canvas, splats: int, load: Load, windows: int) -> Cost | None:
    """Return None for a kernel that does next to nothing.

    `windows` counts the pixels of the three colours in patches that the loss does not skip.
    """
    name, buffers = launch.kernel.name, launch.buffers
    if "count" in buffers:
        return _of_a_sort(launch, canvas, splats, load.pairs)
    if name == "adam":
        return _of_adam(launch, splats)

    pixels, shown, pairs, hits = load
    footprint = canvas.launcher.footprint.itemsize
    drawn = shown * footprint + 4 * pairs
    fused = "moments" in buffers
    written = _PARAMETERS + 2 * _MOMENTS if fused else _PARAMETERS + 12
    return {
        "project": Cost(splats * (_PARAMETERS + footprint + 8), 250 * splats + 150 * shown),
        "count_pairs": Cost(12 * splats + shown * footprint),
        "emit_pairs": Cost(8 * splats + shown * footprint + 8 * pairs),
        "append_pairs": Cost(4 * splats + shown * footprint + 8 * pairs),
        "key_by_depth": Cost(12 * pairs + 4 * shown),
        "key_by_tile": Cost(20 * pairs),
        "blend_forward": Cost(drawn + 16 * pixels, 15 * hits),
        "loss": Cost(36 * pixels, (7 * _BLUR + 45) * windows),
        "ssim_forward": Cost(56 * pixels, (4 * _BLUR + 35) * windows),
        "ssim_backward": Cost(72 * pixels, (3 * _BLUR + 10) * windows),
        "adjust": Cost(37 * pixels, 9 * pixels),
        "adjust_backward": Cost(45 * pixels, 18 * pixels),
        "blend_backward": Cost(drawn + 32 * pixels + 2 * _SUMS * shown, 31 * hits),
        "project_backward": Cost(
            splats * (_PARAMETERS + written + 2 * _SUMS + 2 * _STATISTICS + 12),
            splats * (900 + 420 * fused),
        ),
        "survey": Cost(splats * (_PARAMETERS + _STATISTICS + 12)),
        "resample": Cost(splats * (2 * _PARAMETERS + 2 * _MOMENTS + _STATISTICS + 4)),
    }.get(name)


def _of_a_sort(launch: Launch, canvas: Canvas, splats: int, pairs: float) -> Cost:
    """The same kernels sort splats and pairs. The count that a launch is given tells which."""
    of_splats = launch.buffers["count"] == canvas.count("splats")
    keys, chunk = splats if of_splats else pairs, launch.kernel.constants["CHUNK"]
    assert isinstance(chunk, int)
    counts = 4 * launch.buffers["digit_counts"].shape[0] * np.ceil(keys / chunk)
    moved = {"count_digits": 4 * keys, "scan_digits": counts, "scatter_digits": 16 * keys}
    return Cost(moved[launch.kernel.name] + counts, shape="of splats" if of_splats else "of pairs")


def _of_adam(launch: Launch, splats: int) -> Cost:
    rows = launch.numbers["end_row"] - launch.numbers["first_row"]
    second_moments = 1 if launch.numbers["first_row"] == layout.SH else rows
    return Cost(splats * (20 * rows + 8 * second_moments), splats * 6 * (rows + second_moments))
