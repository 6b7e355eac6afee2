"""What each kernel of a step reads and writes, in the order of the step.

Buffers have a capacity, and `state` says how much of each is in use. What lies past that, or
outside the step's image, holds anything.
"""

from dataclasses import replace

import numpy as np

from fucina.device import Contract, Tolerance, reads, scratch, updates, writes
from fucina.device.contract import Access
from fucina.splat.kernels.layout import EXPOSURE, STATE, STEP, SUMS, VISIT

_F32, _I32, _U32 = np.float32, np.int32, np.uint32

_PARAMETERS = ("groups", "PARAMETER_ROWS", "GROUP")
_MOMENTS = ("groups", "MOMENT_ROWS", "GROUP")
_STATISTICS = ("groups", "STATISTICS_ROWS", "GROUP")
_PER_SPLAT = ("groups * GROUP",)
_PLANES = (4, "rows", "pitch")

_ROUNDING = Tolerance(absolute=1e-6, relative=1e-5)
_PIXEL = Tolerance(absolute=1e-4)
_GRADIENT = Tolerance(relative=1e-3, of_peak=2e-4)

_STEP = reads("step", STEP, (1,))
_STATE = reads("state", STATE, (1,))
_FOOTPRINTS = reads("footprints", "STORED_FOOTPRINT", ("splats",), alignment=16)

PROJECT = Contract(
    "project",
    (
        _STEP,
        _STATE,
        reads("parameters", _F32, _PARAMETERS),
        updates("footprints", "STORED_FOOTPRINT", _PER_SPLAT, alignment=16),
        updates("depth_keys", _U32, _PER_SPLAT),
        updates("splat_ids", _I32, _PER_SPLAT),
    ),
)

_COUNT = reads("count", _I32, (1,))
_DIGIT_COUNTS = ("DIGITS", "chunks")

COUNT_DIGITS = Contract(
    "count_digits",
    (_COUNT, reads("keys", _U32, ("capacity",)), updates("digit_counts", _I32, _DIGIT_COUNTS)),
    {"shift": int},
)
SCAN_DIGITS = Contract(
    "scan_digits",
    (
        _COUNT,
        updates("digit_counts", _I32, _DIGIT_COUNTS),  # Become counts in all earlier chunks.
        writes("digit_totals", _I32, ("DIGITS",)),
    ),
)
SCATTER_DIGITS = Contract(
    "scatter_digits",
    (
        _COUNT,
        reads("keys", _U32, ("capacity",)),
        reads("values", _I32, ("capacity",)),
        reads("digit_counts", _I32, _DIGIT_COUNTS),
        reads("digit_totals", _I32, ("DIGITS",)),
        updates("sorted_keys", _U32, ("capacity",)),
        updates("sorted_values", _I32, ("capacity",)),
    ),
    {"shift": int},
)

_SPLAT_IDS = reads("splat_ids", _I32, ("splats",))
_PER_CHUNK = ("ceil_div(splats, CHUNK)",)

COUNT_PAIRS = Contract(
    "count_pairs",
    (
        _STEP,
        _STATE,
        _FOOTPRINTS,
        _SPLAT_IDS,
        reads("depth_keys", _U32, ("splats",)),
        updates("pair_counts", _I32, ("splats",)),
        updates("chunk_pairs", _I32, _PER_CHUNK),
    ),
)
SCAN_PAIRS = Contract(
    "scan_pairs",
    (
        updates("state", STATE, (1,)),
        updates("chunk_pairs", _I32, ("chunks",)),  # Become counts in all earlier chunks.
    ),
    {"pair_capacity": int},
)
EMIT_PAIRS = Contract(
    "emit_pairs",
    (
        _STEP,
        _STATE,
        _FOOTPRINTS,
        _SPLAT_IDS,
        reads("pair_counts", _I32, ("splats",)),
        reads("chunk_pairs", _I32, _PER_CHUNK),
        updates("tile_keys", _U32, ("pairs",)),
        updates("pair_splats", _I32, ("pairs",)),
    ),
)

_CLAIMED = updates("claimed", np.uint64, (1,))  # Places for pairs. Zero between steps.
_PAIR_SPLATS = reads("pair_splats", _U32, ("pairs",))
_KEYED = (updates("keys", _U32, ("pairs",)), updates("values", _I32, ("pairs",)))

APPEND_PAIRS = Contract(
    "append_pairs",
    (
        _STEP,
        _STATE,
        _FOOTPRINTS,
        reads("depth_keys", _U32, ("splats",)),
        _CLAIMED,
        updates("pair_splats", _U32, ("pairs",)),
        updates("pair_tiles", _I32, ("pairs",)),
    ),
)
TOTAL_CLAIMS = Contract(
    "total_claims", (updates("state", STATE, (1,)), _CLAIMED), {"pair_capacity": int}
)
KEY_BY_DEPTH = Contract(
    "key_by_depth", (_STATE, _PAIR_SPLATS, reads("depth_keys", _U32, ("splats",)), *_KEYED)
)
KEY_BY_TILE = Contract(
    "key_by_tile",
    (
        _STATE,
        _PAIR_SPLATS,
        reads("pair_tiles", _I32, ("pairs",)),
        reads("order", _I32, ("pairs",)),
        *_KEYED,
    ),
)

_TILE_STARTS = reads("tile_starts", _I32, ("tiles + 1",))

FIND_TILE_STARTS = Contract(
    "find_tile_starts",
    (_STATE, reads("tile_keys", _U32, ("pairs",)), writes("tile_starts", _I32, ("tiles + 1",))),
    {"tiles": int},
)
ORDER_TILES = Contract("order_tiles", (_TILE_STARTS, writes("tile_order", _I32, ("tiles",))))

_TILE_LISTS = (
    _STEP,
    _FOOTPRINTS,
    reads("pair_splats", _I32, ("pairs",)),
    _TILE_STARTS,
    reads("tile_order", _I32, ("tiles",), when="ON_GPU"),
)

BLEND_FORWARD = Contract(
    "blend_forward",
    (*_TILE_LISTS, updates("image", _F32, _PLANES, tolerance=_PIXEL)),
    {"tiles": int},
)

_PICTURES = (_STEP, reads("image", _F32, _PLANES), reads("targets", np.uint8, ("slots", *_PLANES)))
_IMAGE_GRADIENT = updates("image_gradient", _F32, _PLANES, tolerance=_GRADIENT)
_ERRORS = writes(  # For each patch and channel, the sums of absolute errors and of 1 − SSIM.
    "errors",
    _F32,
    ("ceil_div(rows, PATCH) * ceil_div(pitch, PATCH)", 4, 2),
    alignment=8,
    tolerance=Tolerance(absolute=1e-3, relative=1e-4),
)
_SLOPES = (3, 3, "rows", "pitch")  # For each colour, SSIM's derivatives by three local means.

LOSS = Contract("loss", (*_PICTURES, _IMAGE_GRADIENT, _ERRORS))
SSIM_FORWARD = Contract("ssim_forward", (*_PICTURES, updates("slopes", _F32, _SLOPES), _ERRORS))
SSIM_BACKWARD = Contract(
    "ssim_backward",
    (
        *_PICTURES,
        reads("slopes", _F32, _SLOPES),
        _IMAGE_GRADIENT,
        replace(_ERRORS, access=Access.UPDATE),
    ),
)

_VISITS = reads("visits", VISIT, ("planned",))
_ADJUSTMENTS = (
    _STATE,
    reads("masks", np.uint8, ("slots", "rows", "pitch"), when="MASKED"),  # Zero is ignored.
    reads("exposures", EXPOSURE, ("views",), when="EXPOSED"),
    replace(_VISITS, when="EXPOSED"),
)

ADJUST = Contract(
    "adjust", (*_PICTURES, *_ADJUSTMENTS, updates("adjusted", _F32, _PLANES, tolerance=_ROUNDING))
)
ADJUST_BACKWARD = Contract(
    "adjust_backward",
    (
        _STEP,
        reads("image", _F32, _PLANES),
        *_ADJUSTMENTS,
        _IMAGE_GRADIENT,
        updates("row_sums", _F32, ("rows", 3), when="EXPOSED"),
    ),
)
FIT_EXPOSURE = Contract(
    "fit_exposure",
    (
        _STEP,
        _STATE,
        _VISITS,
        reads("row_sums", _F32, ("rows", 3)),
        updates("exposures", EXPOSURE, ("views",), tolerance=_GRADIENT),
    ),
)

BLEND_BACKWARD = Contract(
    "blend_backward",
    (
        *_TILE_LISTS,
        _STATE,
        reads("image", _F32, _PLANES),
        reads("image_gradient", _F32, _PLANES),
        updates("sums", SUMS, ("splats",), alignment=16),
        scratch("pair_sums", SUMS, ("pairs",), when="SUMS_EACH_PAIR"),
    ),
    {"tiles": int},
)
PROJECT_BACKWARD = Contract(
    "project_backward",
    (
        _STEP,
        _STATE,
        updates("parameters", _F32, _PARAMETERS, tolerance=_ROUNDING),
        reads("footprints", "STORED_FOOTPRINT", _PER_SPLAT, alignment=16),
        updates("sums", SUMS, _PER_SPLAT, alignment=16),
        updates("gradients", _F32, _PARAMETERS, when="not FUSED_ADAM", tolerance=_GRADIENT),
        updates("moments", _F32, _MOMENTS, when="FUSED_ADAM", tolerance=_GRADIENT),
        updates("statistics", _F32, _STATISTICS, when="TRAINS", tolerance=_GRADIENT),
    ),
)
ADAM = Contract(
    "adam",
    (
        _STEP,
        _STATE,
        reads("gradients", _F32, _PARAMETERS),
        updates("parameters", _F32, _PARAMETERS, tolerance=_ROUNDING),
        updates("moments", _F32, _MOMENTS, tolerance=_GRADIENT),
    ),
    {"first_row": int, "end_row": int},
)
FINISH_STEP = Contract(
    "finish_step",
    (reads("plan", STEP, ("planned",)), updates("step", STEP, (1,)), updates("state", STATE, (1,))),
)

SURVEY = Contract(
    "survey",
    (
        _STATE,
        reads("parameters", _F32, _PARAMETERS),
        reads("statistics", _F32, _STATISTICS),
        updates("opacities", _F32, _PER_SPLAT, tolerance=_ROUNDING),
        updates("scores", _F32, _PER_SPLAT),
        updates("extents", _F32, _PER_SPLAT),
        updates("logits", _F32, _PER_SPLAT, when="HOST_DECAY"),
    ),
)
RESAMPLE = Contract(
    "resample",
    (
        _STATE,
        reads("opacity_decay", _F32, (1,), when="not HOST_DECAY"),
        reads("old_parameters", _F32, _PARAMETERS),
        reads("old_moments", _F32, _MOMENTS),
        reads("parents", _I32, _PER_SPLAT),
        updates("parameters", _F32, _PARAMETERS, tolerance=Tolerance(1e-4, 1e-4)),
        updates("moments", _F32, _MOMENTS),
        updates("statistics", _F32, _STATISTICS),
        reads("logits", _F32, _PER_SPLAT, when="HOST_DECAY"),
    ),
)
