"""How splats and the records of a step lie in device memory."""

import numpy as np

from fucina.device import record_type
from fucina.device.buffer import Array, ceil_div
from fucina.splat.camera import Camera
from fucina.splat.splats import HARMONICS, Splats

GROUP = 32
"""Per-splat arrays are [groups, rows, GROUP]; `shared/splat.h` says why."""

MEANS, SCALES, QUATS, OPACITY, SH = 0, 3, 6, 10, 11
PARAMETER_ROWS = SH + 3 * HARMONICS
TENSORS = {
    "means": slice(MEANS, SCALES),
    "scales": slice(SCALES, QUATS),
    "quats": slice(QUATS, OPACITY),
    "opacities": slice(OPACITY, SH),
    "sh": slice(SH, PARAMETER_ROWS),
}
SECOND_MOMENTS = PARAMETER_ROWS
MOMENT_ROWS = SECOND_MOMENTS + SH + 1
SCORE, EXTENT, STATISTICS_ROWS = 0, 1, 2

HIDDEN = 0xFFFFFFFF
"""The depth key of a splat that reaches no pixel."""
NOISE_SHARPNESS = 150.0
"""Position noise is scaled by (1 − opacity) to this power."""

_F32, _I32 = np.float32, np.int32

STEP = record_type(
    "Step",
    rotation=(_F32, (3, 3)),
    translation=(_F32, (3,)),
    eye=(_F32, (3,)),
    fx=_F32,
    fy=_F32,
    cx=_F32,
    cy=_F32,
    width=_I32,
    height=_I32,
    target=_I32,  # A slot of the pool of targets.
    background=(_F32, (3,)),
    l1_weight=_F32,  # The loss's weights are for one pixel of one channel.
    ssim_weight=_F32,
    alpha_weight=_F32,
    mean_rate=_F32,
    scale_rate=_F32,
    quat_rate=_F32,
    opacity_rate=_F32,
    colour_rate=_F32,
    harmonics_rate=_F32,
    unbias_first=_F32,
    unbias_second=_F32,
    noise=_F32,
    seed=np.uint32,
    scores=_I32,  # Whether refinement will want the splats' scores.
)
"""All that changes from one step to the next. Rendering needs only the camera's fields."""

STATE = record_type(
    "State", splats=_I32, pairs=_I32, steps=_I32, overflow=_I32, pairs_needed=np.int64
)
"""Counts that stay on the device. `overflow` is sticky, and stops every change to the splats."""

EXPOSURE = record_type("Exposure", log_gains=(_F32, (3,)), mean_squares=(_F32, (3,)))
"""How much brighter than the splats a photograph is in each colour, and its optimiser's state."""

VISIT = record_type("Visit", view=_I32, rate=_F32, unbias=_F32)
"""What a step that fits exposures needs beside its `STEP`."""

FOOTPRINT = record_type(
    "Footprint",
    x=_F32,
    y=_F32,
    slope=_F32,
    level=_F32,
    falloff_x=_F32,
    falloff_line=_F32,
    colour=(_F32, (3,)),
    half_width=_F32,
    crest=_F32,
    stretch=_F32,
)
"""A splat on the screen. At (x + dx, y + slope·dx + dl), log2 of its alpha is

    level + falloff_x·dx² + falloff_line·dl².

Alpha counts within the ellipse dl² ≤ stretch²·(half_width² − dx²), which is lowest at dx = crest.
"""

PACKED_FOOTPRINT = record_type(
    "PackedFootprint", x=_F32, y=_F32, slope=_F32, half_width=_F32, halves=(np.uint32, (4,))
)
"""The same with its other eight numbers as halves; `shared/stored.h` says which."""

SUMS = record_type(
    "Sums",
    plain=_F32,
    dx=_F32,
    dl=_F32,
    dx_dx=_F32,
    dx_dl=_F32,
    dl_dl=_F32,
    colour=(_F32, (3,)),
    score=_F32,
    padding=(_F32, (2,)),
)
"""Sums over a splat's pixels: of the loss's derivative by ln(alpha), plain and times the factors
named; of its derivative by the colour; and of the size of the pull on the splat's centre."""


def camera_step(camera: Camera) -> Array:
    """Return a `STEP` array of one element, with the camera's fields filled in."""
    step = np.zeros(1, STEP)
    step["rotation"] = camera.world_to_camera[:3, :3]
    step["translation"] = camera.world_to_camera[:3, 3]
    step["eye"] = camera.eye
    for name in ("fx", "fy", "cx", "cy", "width", "height"):
        step[name] = getattr(camera, name)
    return step


def to_groups(table: Array, groups: int | None = None) -> Array:
    """Turn [splats, rows] into [groups, rows, GROUP], padded with zeros."""
    count, rows = table.shape
    padded = np.zeros(((groups or ceil_div(count, GROUP)) * GROUP, rows), np.float32)
    padded[:count] = table
    return np.ascontiguousarray(padded.reshape(-1, GROUP, rows).transpose(0, 2, 1))


def from_groups(grouped: Array, count: int) -> Array:
    """Turn [groups, rows, GROUP] into [count, rows]."""
    return grouped.transpose(0, 2, 1).reshape(-1, grouped.shape[1])[:count]


def to_table(splats: Splats) -> Array:
    """Return [splats, PARAMETER_ROWS]. Harmonics that the splats lack are zero."""
    table = np.zeros((len(splats), PARAMETER_ROWS), np.float32)
    table[:, MEANS:SCALES] = splats.means
    table[:, SCALES:QUATS] = splats.scales
    table[:, QUATS:OPACITY] = splats.quats
    table[:, OPACITY] = splats.opacities
    sh_rows = 3 * splats.sh.shape[1]
    table[:, SH : SH + sh_rows] = splats.sh.reshape(len(splats), sh_rows)
    return table


def from_table(table: Array, harmonics: int = HARMONICS) -> Splats:
    return Splats(
        table[:, MEANS:SCALES],
        table[:, SCALES:QUATS],
        table[:, QUATS:OPACITY],
        table[:, OPACITY],
        table[:, SH : SH + 3 * harmonics].reshape(len(table), harmonics, 3),
    )
