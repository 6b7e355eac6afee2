"""The checks of every splat kernel, and which of them each variant must pass."""

from collections.abc import Callable, Iterator
from functools import partial

from fucina.evidence.harness import Harness
from fucina.evidence.workload import Case, Job
from fucina.splat.evidence import raster_cases as raster
from fucina.splat.evidence import step_cases as step
from fucina.splat.kernels.launcher import SHAPES
from fucina.splat.kernels.variants import JOB_NAME, stages


def _checks(backend: str) -> dict[str, tuple[Callable[[Harness], None], str]]:
    """Return each check by its name, with the stages whose other variants take it too."""
    chunk, drawing = SHAPES[backend].tile_chunk, "splats forward backward"
    return {
        "a picture of 1 × 1": (partial(raster.random_splats, 1, 1, 5), ""),
        "a picture of 45 × 27": (partial(raster.random_splats, 45, 27, 203), drawing),
        "a picture of 16 × 131": (partial(raster.random_splats, 16, 131, 64), ""),
        "no splat": (partial(raster.hidden_splats, 0), "pairs sort"),
        "no visible splat": (partial(raster.hidden_splats, 40), "splats"),
        "one splat over the whole screen": (raster.one_huge_splat, "splats"),
        "long, thin splats": (raster.thin_splats, "splats"),
        "anti-aliasing": (raster.antialiased_splats, ""),
        "pixels that end": (raster.opaque_splats, "backward"),
        "light at a transmittance near 1e-4": (raster.faint_light, "splats forward"),
        "100,000 splats in one tile": (raster.crowded_tile, ""),
        "tile lists": (partial(raster.tile_lists, 0), "pairs"),
        "tile lists of large splats": (partial(raster.tile_lists, 1.5), ""),
        "a sort of no key": (partial(raster.stable_sort, 0, 32, 1), ""),
        "a sort of one key": (partial(raster.stable_sort, 1, 32, 1), ""),
        "a sort of one chunk": (partial(raster.stable_sort, chunk, 8, 256), ""),
        "a sort of three values": (partial(raster.stable_sort, chunk + 1, 13, 3), "sort"),
        "a sort of 32 bits": (partial(raster.stable_sort, 2 * chunk + 809, 32, 2**32), "sort"),
        "a sort of 17 bits": (partial(raster.stable_sort, 5 * chunk - 480, 17, 5000), ""),
        "the loss at 1 × 1": (partial(step.loss, 1, 1), "ssim"),
        "the loss at 7 × 70": (partial(step.loss, 7, 70), "ssim"),
        "the loss at 64 × 64": (partial(step.loss, 64, 64), "ssim"),
        "the loss at 141 × 37": (partial(step.loss, 141, 37), "ssim"),
        "a mask": (partial(step.adjustments, True, False), ""),
        "an exposure": (partial(step.adjustments, False, True), ""),
        "a mask and an exposure": (partial(step.adjustments, True, True), "ssim"),
        "a whole step": (step.whole_step, "sort backward adam launch"),
        "the photograph of each step": (step.photographs, "targets"),
        "an overflow": (step.overflow, "pairs adam"),
        "pairs past 32 bits": (step.pairs_past_32_bits, ""),
        "shaking": (step.shaking, "adam"),
        "a survey with NaN": (step.survey_with_nan, "decay"),
        "resampling": (step.resampling, "decay"),
    }


def cases(backend: str) -> Iterator[Case]:
    checks = _checks(backend)
    for name, (check, _) in checks.items():
        yield Case(name, check)
    for stage in stages(backend):
        for variant in stage.variants[1:]:
            for name, (check, varied) in checks.items():
                if stage.name in varied.split():
                    yield Case(name, check, {stage.name: variant.name})
    yield Case("compensated sums", raster.compensated_sums, {"backward": "kahan"})


JOB = Job(JOB_NAME, stages, cases)
