"""The whole step, and the kernels of refinement."""

import numpy as np
import pytest

from fucina.device import Tolerance, cache
from fucina.errors import CapacityError, InputError
from fucina.evidence.harness import compare
from fucina.splat.kernels import contracts, layout, reference
from fucina.splat.kernels.launcher import Launcher, Variants, over_items
from fucina.splat.kernels.pipeline import Canvas, Pipeline, room_for_pairs
from tests.splat.cases import Rig, make_camera, make_table, place

CAMERA = make_camera(37, 22)


class StepRig(Rig):
    def __init__(self, device, table, **options):
        super().__init__(device, table, CAMERA, **options)
        random = np.random.default_rng(2)
        self.target = random.integers(256, size=(CAMERA.height, CAMERA.width, 4), dtype=np.uint8)
        self.old_moments = random.uniform(1e-6, 1e-4, (len(table), layout.MOMENT_ROWS))
        self.moments = self.upload_table(self.old_moments)
        self.statistics = self.upload_table(np.zeros((len(table), layout.STATISTICS_ROWS)))
        self.plan = np.concatenate([self.step] * 2, dtype=layout.STEP)
        self.plan["seed"] = (0, 77)
        self.loss = self.canvas.loss(self.harness.upload(self.planes(self.target)[None]))

    def run_step(self):
        self.harness.run(
            *self.pipeline.forward(),
            self.loss,
            *self.pipeline.backward_and_update(self.moments, self.statistics),
            self.canvas.finish_step(self.harness.upload(self.plan)),
        )


@pytest.mark.parametrize("adam", ["fused", "separate"])
def test_a_step_is_the_references(device, adam):
    table = make_table(CAMERA, 90)
    rig = StepRig(device, table, variants=Variants(adam=adam))
    rig.run_step()

    picture = reference.Picture(table, CAMERA)
    loss = reference.Loss(picture.image, rig.target, rig.step[0])
    gradient, scores = picture.backward(loss.image_gradient)
    moved, moments = reference.adam(table, rig.old_moments, gradient, rig.step[0])
    contract = contracts.PROJECT_BACKWARD
    compare("parameters", rig.table(rig.parameters), moved, contract["parameters"].tolerance)
    for part in np.split(np.arange(layout.MOMENT_ROWS), [layout.SECOND_MOMENTS]):
        ours = rig.table(rig.moments)[:, part]
        compare("moments", ours, moments[:, part], contract["moments"].tolerance)
    ours, extents = rig.table(rig.statistics).T
    compare("scores", ours, scores, contract["statistics"].tolerance)
    np.testing.assert_array_equal(extents > 0, scores > 0)
    assert rig.state()["steps"] == 1
    assert device.read(rig.canvas.step)["seed"] == 77


def test_the_steps_gradient_is_that_of_finite_differences(device):
    """Wide, faint splats reach every pixel, so that no nudge crosses a cut-off."""
    table = make_table(CAMERA, 6, seed=3).astype(np.float64)
    table[:, :3] = place(CAMERA, table[:, 11:13] * 20 + (18, 11), np.arange(6) / 4 + 2)
    table[:, 3:6] = table[:, 3:6] / 8 + 0.3
    table[:, layout.OPACITY] /= 6
    rig = StepRig(device, table)
    rig.harness.run(*rig.pipeline.forward(), rig.loss, *rig.pipeline.backward())
    gradient = rig.table(rig.pipeline.gradients)

    def loss(nudged):
        return reference.Loss(
            reference.Picture(nudged, CAMERA).image, rig.target, rig.step[0]
        ).value

    random = np.random.default_rng(0)
    for rows in np.split(np.arange(59), [3, 6, 10, 11, 14]):
        nudge = np.zeros_like(table)
        nudge[:, rows] = 1e-7 * np.sign(gradient[:, rows]) * random.random((6, len(rows)))
        change = (loss(table + nudge) - loss(table - nudge)) / 2
        assert (gradient * nudge).sum() == pytest.approx(change, rel=1e-3)


def test_an_overflow_changes_nothing_and_is_sticky(device):
    rig = StepRig(device, make_table(CAMERA, 90), pairs=20)
    kept = (rig.parameters, rig.moments, rig.statistics, rig.canvas.step)
    before = [device.read(buffer) for buffer in kept]
    rig.run_step()
    needed = rig.state()["pairs_needed"]
    assert needed > 20

    rig.pipeline = Pipeline(rig.canvas, rig.parameters, needed)
    rig.run_step()
    assert (rig.state()["overflow"], rig.state()["steps"]) == (1, 0)
    for buffer, old in zip(kept, before, strict=True):
        np.testing.assert_array_equal(device.read(buffer), old)

    device.write(rig.canvas.count("overflow"), np.zeros(1, np.int32))
    rig.run_step()
    assert (rig.state()["overflow"], rig.state()["steps"], rig.state()["pairs"]) == (0, 1, needed)


def test_more_pairs_than_32_bits_count_are_an_overflow(device):
    rig = Rig(device, make_table(CAMERA, 0), CAMERA)
    device.write(rig.canvas.count("splats"), np.array([3000 * 256], np.int32))
    chunk_pairs = rig.harness.upload(np.full(3000, 2**32 // 3000 + 1, np.int32))
    scan = rig.canvas.launcher.kernel(contracts.SCAN_PAIRS, CHUNK=256)
    state = rig.canvas.state
    rig.harness.run(over_items(scan, 1, state=state, chunk_pairs=chunk_pairs, pair_capacity=10**6))
    assert (rig.state()["overflow"], rig.state()["pairs"]) == (1, 0)
    with pytest.raises(CapacityError, match="4,294,968,000 pairs"):
        room_for_pairs(int(rig.state()["pairs_needed"]), device)


def test_only_faint_visible_splats_are_shaken(device):
    table = make_table(CAMERA, 600)
    table[:, :3] = place(CAMERA, np.full((600, 2), 10), np.repeat([2, 2, -2], 200))
    table[:, layout.OPACITY] = np.repeat([-5, 0, -5], 200)
    rig = StepRig(device, table)
    rig.step["mean_rate"], rig.step["noise"] = 0, 0.01
    device.write(rig.canvas.step, rig.step)
    rig.run_step()
    moves = rig.table(rig.parameters)[:, :3] - table[:, :3]
    spread = 0.01 * (1 + np.exp(-5)) ** -layout.NOISE_SHARPNESS
    np.testing.assert_allclose(np.cov(moves[:200].T) / spread**2, np.eye(3), atol=0.25)
    assert np.abs(moves[:200].mean(axis=0)).max() < 0.25 * spread
    assert not moves[200:].any()


def test_a_splat_that_is_not_finite_harms_no_other_and_is_surveyed_as_transparent(device):
    table = make_table(CAMERA, 70)
    table[[3, 4, 5, 6], [0, 3, 7, 10]] = (np.nan, np.inf, np.nan, np.nan)
    rig = StepRig(device, table)
    rig.run_step()
    is_sound = np.isfinite(table).all(axis=1)
    np.testing.assert_array_equal(np.isfinite(rig.table(rig.parameters)).all(axis=1), is_sound)

    names = ("opacities", "scores", "extents")
    columns = {name: rig.harness.allocate((rig.groups * 32,), np.float32) for name in names}
    kernel = rig.canvas.launcher.kernel(contracts.SURVEY)
    buffers = {
        "state": rig.canvas.state,
        "parameters": rig.parameters,
        "statistics": rig.statistics,
    }
    rig.harness.run(over_items(kernel, rig.groups * 32, **buffers, **columns))
    opacities = 1 / (1 + np.exp(-rig.table(rig.parameters)[:, layout.OPACITY]))
    expected = (np.where(is_sound, opacities, 0), *rig.table(rig.statistics).T)
    for column, values in zip(columns.values(), expected, strict=True):
        rig.harness.expect(column[:70], values)


def test_resampling_moves_parameters_and_moments_together(device):
    table = make_table(CAMERA, 75)
    table[:2, layout.OPACITY] = (40, -5.5)
    parents = np.repeat(np.arange(75, dtype=np.int32), np.resize([2, 1, 0, 1, 2, 2, 0], 75))
    rig = StepRig(device, table)
    rig.count = len(parents)
    device.write(rig.canvas.count("splats"), np.array([rig.count], np.int32))
    kept = {"parameters": rig.parameters, "moments": rig.moments, "statistics": rig.statistics}
    new = {name: rig.harness.allocate(old.shape, old.dtype) for name, old in kept.items()}
    launch = over_items(
        rig.canvas.launcher.kernel(contracts.RESAMPLE),
        rig.groups * 32,
        **new,
        state=rig.canvas.state,
        old_parameters=rig.parameters,
        old_moments=rig.moments,
        parents=rig.harness.upload(np.resize(parents, rig.groups * 32)),
        opacity_decay=rig.harness.upload(np.array([0.003], np.float32)),
    )
    rig.harness.run(launch)

    expected = reference.resample(table, parents, 0.003)
    tolerance = contracts.RESAMPLE["parameters"].tolerance
    compare("parameters", rig.table(new["parameters"]), expected, tolerance)
    is_whole = np.bincount(parents)[parents, None] == 1
    moments = rig.old_moments[parents].astype(np.float32) * is_whole
    compare("moments", rig.table(new["moments"]), moments, Tolerance())
    assert not rig.table(new["statistics"]).any()


def test_an_unknown_variant_is_refused():
    with pytest.raises(InputError, match="tile, warp, pixel"):
        Variants(backward="block")


@pytest.mark.parametrize("capability", [pytest.param((8, 0), marks=pytest.mark.slow), (9, 0)])
def test_nvrtc_compiles_every_kernel(cpu, capability):
    compiler = pytest.importorskip("fucina.device.cuda.compiler").Nvrtc(capability, False)
    launcher = Launcher("cuda")
    kernels = [launcher.kernel(contracts.SURVEY), launcher.kernel(contracts.RESAMPLE)]
    for variants in (Variants(), Variants("warp", "separate"), Variants("pixel")):
        canvas = Canvas(cpu, Launcher("cuda", variants), 64, 64)
        rows = (layout.PARAMETER_ROWS, layout.MOMENT_ROWS, layout.STATISTICS_ROWS)
        parameters, *state = (cpu.allocate((1, count, 32), np.float32) for count in rows)
        pipeline = Pipeline(canvas, parameters, 100)
        launches = [
            *(*pipeline.forward(), *pipeline.backward(), *pipeline.backward_and_update(*state)),
            canvas.loss(cpu.allocate((1, *canvas.image.shape), np.uint8)),
            canvas.finish_step(cpu.allocate((1,), layout.STEP)),
        ]
        kernels += [launch.kernel for launch in launches]
    declared = {c for c in vars(contracts).values() if isinstance(c, contracts.Contract)}
    assert {kernel.contract for kernel in kernels} == declared
    for source, text in {(kernel.source, kernel.text) for kernel in kernels}:
        assert cache.holds(cache.build(compiler, source, text))
