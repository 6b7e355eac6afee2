"""The forms that each stage of a training step can take. The first of each is the default."""

from functools import cache

from fucina.evidence.variants import LAUNCH, Choices, Risk, Stage, Variant

JOB_NAME = "splat"

HOST_SCAN, HOST_DECAY, TARGET_UPLOAD = "scan on the host", "decay on the host", "target upload"
"""Sections of the host's work, as a profile names them."""

_SAME, _REORDERED, _LOWER = Risk.SAME_BITS, Risk.REORDERED_SUMS, Risk.LOWER_PRECISION
_SORT = ("scatter_digits", "count_digits", "scan_digits", HOST_SCAN)

_SPLATS = Stage(
    "splats",
    (
        Variant("f32", _SAME, "a projected splat is 48 bytes of floats"),
        Variant("f16", _LOWER, "a projected splat is 32 bytes, half of them halves"),
    ),
    ("project", "count_pairs", "emit_pairs", "append_pairs", "blend_forward", "blend_backward"),
)
_PAIRS = Stage(
    "pairs",
    (
        Variant("scan", _SAME, "listed in depth order by a scan, then sorted by tile"),
        Variant(
            "subgroup", _SAME, "one atomic for 32 splats, then sorted by splat, depth and tile"
        ),
        Variant("atomic", _SAME, "one atomic for each pair, then sorted by splat, depth and tile"),
    ),
    (
        *("emit_pairs", "count_pairs", "scan_pairs"),
        *("append_pairs", "total_claims", "key_by_depth", "key_by_tile", *_SORT),
    ),
)
_SCAN = Stage(
    "sort",
    (
        Variant("device", _SAME, "every pass is on the device"),
        Variant("host", _SAME, "the host scans the counts of each pass"),
    ),
    (*_SORT, "upload", "download"),
)
_FLOAT_SUMS = Variant("f32", _SAME, "a pixel's colour is summed in floats")
_HALF_SUMS = Variant("f16", _LOWER, "a pixel's colour is summed in halves, two to an instruction")
_SSIM = Stage(
    "ssim",
    (
        Variant("fused", _SAME, "the loss and its gradient in one kernel"),
        Variant("separate", _REORDERED, "two kernels, with SSIM's slopes in memory between them"),
    ),
    ("loss", "ssim_forward", "ssim_backward"),
)
_BACKWARD = Stage(
    "backward",
    (
        Variant("tile", _SAME, "a splat's sums over a tile are handed on once"),
        Variant("kahan", _REORDERED, "the same, with Kahan's summation within the tile"),
        Variant("subgroup", _REORDERED, "sums across a warp or vector, then atomics"),
        Variant("pixel", _REORDERED, "atomics from every lane"),
    ),
    ("blend_backward",),
)
_ADAM = Stage(
    "adam",
    (
        Variant("fused", _SAME, "inside the backward pass of the projection"),
        Variant(
            "per-tensor", _REORDERED, "stored gradients, and a launch for each of five tensors"
        ),
    ),
    ("project_backward", "adam"),
)
_TARGETS = Stage(
    "targets",
    (
        Variant("resident", _SAME, "photographs stay on the device"),
        Variant("uploaded", _SAME, "each step uploads its photograph"),
    ),
    ("upload", TARGET_UPLOAD),
)
_DECAY = Stage(
    "decay",
    (
        Variant("device", _SAME, "opacities fade in the kernel that splits and prunes"),
        Variant("host", _REORDERED, "the host fades them, and uploads them"),
    ),
    ("resample", "survey", HOST_DECAY),
)


@cache
def stages(backend: str) -> tuple[Stage, ...]:
    """In the order of a step. The CPU's vectors have no arithmetic on halves."""
    sums = (_FLOAT_SUMS,) if backend == "cpu" else (_FLOAT_SUMS, _HALF_SUMS)
    forward = Stage("forward", sums, ("blend_forward",))
    return _TARGETS, _SPLATS, _PAIRS, _SCAN, forward, _SSIM, _BACKWARD, _ADAM, _DECAY, LAUNCH


def sums_in_order(backend: str, choices: Choices) -> bool:
    """Tell whether a step adds no floats atomically, and so gives the same bits every time."""
    return backend == "cpu" and choices["backward"] in ("tile", "kahan")
