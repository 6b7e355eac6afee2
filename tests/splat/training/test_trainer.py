from dataclasses import replace

import pytest

from fucina.device.cpu import CpuDevice
from fucina.errors import CapacityError
from fucina.evidence.variants import Choices
from fucina.splat.evaluation import evaluate, over_background, premultiply
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.pipeline import room_for_pairs
from fucina.splat.kernels.variants import stages
from fucina.splat.scenes.images import read_pixels, write_png
from fucina.splat.training.checkpoint import Source, load_checkpoint, save_checkpoint
from fucina.splat.training.recipe import Settings
from fucina.splat.training.targets import TargetPool
from fucina.splat.training.trainer import Snapshot, Trainer


def start(device, scene, steps=90, max_splats=1000, seed=0, **options):
    views = scene.views("train")
    snapshot = Snapshot.at_start(views, scene.points, Settings(steps, max_splats, seed))
    return Trainer(device, views, snapshot, **options)


def finish(trainer):
    trainer.advance(10**9)
    return trainer.model.tables()


def assert_same_bits(tables, others):
    for table, other in zip(tables, others, strict=True):
        assert table.tobytes() == other.tobytes()


@pytest.fixture(scope="module")
def unbroken(cpu, scene):
    return finish(start(cpu, scene))


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_one_model_is_right_on_white_and_on_black(request, backend, scene):
    device = request.getfixturevalue(backend)
    trainer = start(device, scene, steps=400)
    first_count = trainer.model.count
    finish(trainer)
    assert first_count < trainer.model.count <= 1000
    assert 0 < trainer.loss < 0.03
    for background in ("white", "black"):
        scores = evaluate(device, trainer.model.splats(), scene.views("test"), background)
        assert scores.psnr > 21


@pytest.mark.parametrize("backend", ["portable", "simulated", "cuda", "webgpu"])
def test_backends_track_the_cpu_through_an_overflow_and_a_refinement(request, backend, cpu, scene):
    ours, theirs = start(cpu, scene), start(request.getfixturevalue(backend), scene, pairs=64)
    for trainer in (ours, theirs):
        trainer.step = 21  # The simulator is slow, so skip to shortly before a refinement.
        trainer.advance(3)
    assert theirs.loss == pytest.approx(ours.loss, rel=0.01)
    for trainer in (ours, theirs):
        trainer.advance(3)
    assert theirs.model.count == pytest.approx(ours.model.count, rel=0.02)
    assert theirs.loss == pytest.approx(ours.loss, rel=0.1)


@pytest.mark.parametrize("stop", [13, 25, 61])
def test_a_resumed_run_equals_an_unbroken_one(cpu, scene, unbroken, tmp_path, stop):
    trainer = start(cpu, scene)
    trainer.advance(stop)
    save_checkpoint(tmp_path / "run.npz", trainer.snapshot(), Source())
    snapshot, _ = load_checkpoint(tmp_path / "run.npz")
    assert_same_bits(finish(Trainer(cpu, scene.views("train"), snapshot)), unbroken)


def test_the_number_of_threads_changes_nothing(scene, unbroken):
    with CpuDevice(threads=1) as device:
        assert_same_bits(finish(start(device, scene)), unbroken)


def test_overflows_in_mid_training_change_nothing(cpu, scene, unbroken):
    trainer = start(cpu, scene, pairs=1)
    trainer.advance(7)
    trainer._record(100)
    cramped = trainer.program
    assert_same_bits(finish(trainer), unbroken)
    assert trainer.program is not cramped


@pytest.mark.parametrize(("slots", "resident"), [(1, True), (5, True), (5, False)])
def test_a_small_pool_of_targets_changes_nothing(cpu, scene, unbroken, slots, resident):
    pool = TargetPool(cpu, scene.views("train"), resident, nbytes=slots * 4 * 40 * 48)
    trainer = start(cpu, scene, targets=pool)
    assert pool.slots + pool.ahead == slots
    assert_same_bits(finish(trainer), unbroken)


@pytest.mark.parametrize(
    "flags",
    ["pairs=atomic sort=host", "pairs=subgroup targets=uploaded launch=single"],
)
def test_variants_of_the_same_bits_give_the_same_run(cpu, scene, unbroken, flags):
    choices = Choices(stages("cpu")).with_flags(flags.split(), "cpu")
    assert_same_bits(finish(start(cpu, scene, choices=choices, pairs=500)), unbroken)


def test_the_seed_matters(cpu, scene, unbroken):
    assert finish(start(cpu, scene, seed=1)).parameters.tobytes() != unbroken.parameters.tobytes()


def test_a_replay_from_outside_is_a_real_step(cpu, scene):
    trainer = start(cpu, scene)
    trainer.advance(1)
    for _ in range(3):
        trainer.program.replay()
        assert cpu.read(trainer.canvas.state)["pairs"] > 0


def test_views_of_several_sizes_share_one_recorded_step(cpu, scene):
    sizes = [(40, 40), (23, 37), (35, 11)] * 4
    views = [view.resized(*size) for view, size in zip(scene.views("train"), sizes, strict=True)]
    trainer = Trainer(cpu, views, Snapshot.at_start(views, scene.points, Settings(400, 1000)))
    finish(trainer)
    assert evaluate(cpu, trainer.model.splats(), views, "white").psnr > 25


def test_an_opaque_scene_without_points_is_learnt(cpu, scene, tmp_path):
    views = [replace(view, path=tmp_path / view.path.name) for view in scene.views("train")]
    for view, original in zip(views, scene.views("train"), strict=True):
        write_png(view.path, over_background(premultiply(read_pixels(original)), 0.4))
    trainer = Trainer(cpu, views, Snapshot.at_start(views, scene.points, Settings(400, 1000)))
    finish(trainer)
    for background in ("white", "black"):
        assert evaluate(cpu, trainer.model.splats(), views, background).psnr > 21


@pytest.mark.parametrize("limit", [1, 150, 230])
def test_the_limit_on_splats_holds_from_the_start(cpu, scene, limit):
    trainer = start(cpu, scene, max_splats=limit)
    counts = [trainer.model.count]
    while not trainer.finished:
        trainer.advance(25)
        counts.append(trainer.model.count)
    assert max(counts) == limit


def test_no_buffer_outgrows_what_a_kernel_can_be_given(cpu, scene, monkeypatch, caplog):
    monkeypatch.setattr(cpu, "largest_operand", 90_000)
    trainer = start(cpu, scene, steps=400)
    finish(trainer)
    assert trainer.model.count == trainer.model.capacity == 288
    assert caplog.text.count("Growth stops at 288 splats") == 1
    assert max(trainer.model.moments.nbytes, trainer.targets.buffer.nbytes) <= 90_000
    assert room_for_pairs(20_000, cpu, Launcher("cpu")) == 22_500
    monkeypatch.setattr(cpu, "largest_operand", 20_000)
    with pytest.raises(CapacityError, match="can train 64 splats, not"):
        start(cpu, scene)
