"""The checks that `fucina check` ships, on every backend, and what they leave to be tested."""

import numpy as np
import pytest

from fucina.device import Contract, cache
from fucina.device.cpu import CCompiler, CpuDevice
from fucina.errors import CapacityError
from fucina.evidence.harness import CheckError, Harness
from fucina.evidence.variants import Choices
from fucina.splat.evidence import JOB, raster_cases
from fucina.splat.evidence.rig import (
    StepRig,
    make_camera,
    make_pictures,
    make_step,
    make_table,
)
from fucina.splat.kernels import contracts, layout, reference
from fucina.splat.kernels.adjustment import Exposures, adjusted_loss
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.pipeline import room_for_pairs
from fucina.splat.kernels.sort import RadixSort
from fucina.splat.kernels.work import segments

BACKENDS = {
    "cpu": "cpu",
    "portable": "cpu",
    "simulated": "cuda",
    "cuda": "cuda",
    "webgpu": "webgpu",
}


def every_case():
    for fixture, backend in BACKENDS.items():
        for case in JOB.cases(backend):
            label = " ".join([fixture, case.name, *map("=".join, case.variants.items())])
            marks = [pytest.mark.slow] * (fixture == "portable" and bool(case.variants))
            yield pytest.param(fixture, case, id=label.replace("×", "x"), marks=marks)


@pytest.mark.parametrize(("fixture", "case"), list(every_case()))
def test_case(request, fixture, case):
    device = request.getfixturevalue(fixture)
    harness = Harness(device, Choices(JOB.stages(device.backend), case.variants))
    case.run(harness)
    assert harness.launched


@pytest.mark.parametrize("backend", ["cpu", "simulated", "webgpu"])
def test_plain_sums_fail_the_check_of_compensated_ones(request, backend):
    with pytest.raises(CheckError, match=r"blend_backward\.sums"):
        raster_cases.compensated_sums(Harness(request.getfixturevalue(backend)))


@pytest.mark.slow
def test_the_scalar_build_that_the_benchmark_compares_with():
    with CpuDevice(1, CCompiler(portable=True, flags=["-DSIMD_SCALAR"])) as scalar:
        raster_cases.random_splats(45, 27, 203, Harness(scalar))


@pytest.mark.parametrize("backend", ["cuda", pytest.param("webgpu", marks=pytest.mark.slow)])
def test_millions_of_keys_are_sorted(request, backend):
    """More chunks than one round of the scan takes."""
    gpu = request.getfixturevalue(backend)
    count = 5_000_003
    keys = np.random.default_rng(0).integers(2**14, size=count, dtype=np.uint32)
    launcher = Launcher(gpu.backend)
    sort = RadixSort(gpu, launcher, count, 14, launcher.shapes.tile_chunk)
    gpu.write(sort.unsorted.keys, keys)
    gpu.write(sort.unsorted.values, np.arange(count, dtype=np.int32))
    gpu.run(*sort.work(gpu.upload(np.array([count], np.int32))))
    np.testing.assert_array_equal(gpu.read(sort.sorted.values), np.argsort(keys, kind="stable"))


def test_more_pairs_than_32_bits_count_are_refused(cpu):
    with pytest.raises(CapacityError, match="4,294,968,000 pairs"):
        room_for_pairs(4_294_968_000, cpu, Launcher("cpu"))


def test_the_references_gradient_of_the_loss_is_that_of_finite_differences():
    image, target = make_pictures(14, 9)
    step, image = make_step(make_camera(14, 9))[0], image.astype(np.float64)
    gradient = reference.Loss(image, target, step).image_gradient
    for index in np.random.default_rng(0).choice(image.size, 40, replace=False):
        nudge = 1e-6 * (np.arange(image.size) == index).reshape(image.shape)
        above, below = (reference.Loss(image + d, target, step).value for d in (nudge, -nudge))
        assert (above - below) / 2e-6 == pytest.approx(gradient.flat[index], rel=1e-4, abs=1e-9)


def test_the_references_gradients_with_a_mask_and_gains_are_those_of_finite_differences():
    image, target = make_pictures(14, 9)
    step, random = make_step(make_camera(14, 9))[0], np.random.default_rng(0)
    image, gains, kept = (
        image.astype(np.float64),
        np.array([0.2, -0.1, 0]),
        random.random((9, 14)) < 0.7,
    )
    truth = reference.AdjustedLoss(image, target, step, gains, kept)
    for _ in range(10):
        nudge, shift = 1e-7 * random.normal(size=image.shape), 1e-7 * random.normal(size=3)
        above, below = (
            reference.AdjustedLoss(image + s * nudge, target, step, gains + s * shift, kept).value
            for s in (1, -1)
        )
        change = (truth.image_gradient * nudge).sum() + truth.by_log_gains @ shift
        assert (above - below) / 2 == pytest.approx(change, rel=1e-4)


@pytest.mark.parametrize("antialias", [False, True])
def test_the_steps_gradient_is_that_of_finite_differences(device, antialias):
    """Wide, faint splats reach every pixel, so that no nudge crosses a cut-off."""
    camera = StepRig.CAMERA
    table = make_table(camera, 6, seed=3).astype(np.float64)
    table[:, :3] = camera.unproject(table[:, 11:13] * 20 + (18, 11), np.arange(6) / 4 + 2)
    table[:, 3:6] = table[:, 3:6] / 8 + 0.3
    table[:, layout.OPACITY] /= 6
    if antialias:  # Thin enough for the filter to matter.
        table[:, 3:5] -= 3.3
    rig = StepRig(Harness(device), table, antialias=antialias)
    rig.run(*rig.pipeline.forward(), *rig.loss, *rig.pipeline.backward())
    gradient = rig.table(rig.pipeline.gradients)

    def loss(nudged):
        image = reference.Picture(nudged, camera, antialias).image
        return reference.Loss(image, rig.target, rig.step[0]).value

    random = np.random.default_rng(0)
    for rows in np.split(np.arange(59), [3, 6, 10, 11, 14]):
        nudge = np.zeros_like(table)
        nudge[:, rows] = 1e-7 * np.sign(gradient[:, rows]) * random.random((6, len(rows)))
        change = (loss(table + nudge) - loss(table - nudge)) / 2
        assert (gradient * nudge).sum() == pytest.approx(change, rel=1e-3)


@pytest.mark.parametrize(
    "capability",
    [(9, 0), *(pytest.param(c, marks=pytest.mark.slow) for c in ((8, 0), (8, 9), (12, 0)))],
)
def test_nvrtc_compiles_every_kernel_of_every_variant(simulated, capability):
    compiler = pytest.importorskip("fucina.device.cuda.compiler").Nvrtc(capability, False)
    defaults, kernels = Choices(JOB.stages("cuda")), []
    for stage in defaults.stages:
        for variant in stage.variants:
            harness = Harness(simulated, defaults.but({stage.name: variant.name}))
            rig = StepRig(harness, make_table(StepRig.CAMERA, 1), pairs=1)
            parts = segments([*rig.step_work(), *rig.pipeline.backward()])
            kernels += [x.kernel for part in parts if isinstance(part, list) for x in part]
            kernels += map(rig.launcher.kernel, (contracts.SURVEY, contracts.RESAMPLE))
    harness = Harness(simulated, defaults)
    rig = StepRig(harness, make_table(StepRig.CAMERA, 1), pairs=1, antialias=True)
    targets = harness.allocate((1, *rig.canvas.image.shape), np.uint8)
    masks = harness.allocate((1, *targets.shape[2:]), np.uint8)
    exposures = Exposures(*(harness.allocate((1,), t) for t in (layout.EXPOSURE, layout.VISIT)))
    kernels += [x.kernel for x in rig.step_work()]
    for options in ((masks, None), (None, exposures), (masks, exposures)):
        kernels += [x.kernel for x in adjusted_loss(rig.canvas, targets, *options)]
    declared = {c for c in vars(contracts).values() if isinstance(c, Contract)}
    assert {kernel.contract for kernel in kernels} == declared
    for source, text in {(kernel.source, kernel.text) for kernel in kernels}:
        assert cache.holds(cache.build(compiler, source, text))
