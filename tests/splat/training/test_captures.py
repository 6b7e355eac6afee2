"""What real captures need of training: masks, exposure, anti-aliasing, and bounds on memory."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fucina.errors import InputError
from fucina.splat.evaluation import evaluate
from fucina.splat.scenes import Points
from fucina.splat.scenes.images import read_pixels, write_png
from fucina.splat.training import targets
from fucina.splat.training import trainer as trainers
from fucina.splat.training.checkpoint import Source, load_checkpoint, save_checkpoint
from fucina.splat.training.recipe import Settings
from fucina.splat.training.targets import TargetPool
from fucina.splat.training.trainer import Snapshot, Trainer


def start(device, views, steps=400, points=None, **options):
    switches = {name: options.pop(name, False) for name in ("exposure", "antialias")}
    snapshot = Snapshot.at_start(views, points or Points(), Settings(steps, 1000, **switches))
    return Trainer(device, views, snapshot, **options)


def trained(device, views, **options):
    trainer = start(device, views, **options)
    trainer.advance(10**9)
    return trainer


def retouched(views, folder, change):
    """Return the views with new photographs. `change` edits the pixels, given the view's index."""
    for index, view in enumerate(views):
        pixels = read_pixels(view).copy()
        change(index, pixels)
        write_png(folder / view.path.name, pixels)
    return [replace(view, path=folder / view.path.name) for view in views]


def score(device, trainer, views):
    return evaluate(device, trainer.model.splats(), views, "white").psnr


@pytest.fixture
def smudged(scene, tmp_path):
    """A finger is in front of the lens in most photographs, and their masks cover it."""

    def smudge(index, pixels):
        if index % 4:
            pixels[10:24, 8:24] = (255, 0, 255, 255)

    mask = np.ones((40, 40), bool)
    mask[10:24, 8:24] = False
    Image.fromarray(mask).save(tmp_path / "mask.png")
    views = retouched(scene.views("train"), tmp_path, smudge)
    return [replace(v, mask=tmp_path / "mask.png") if i % 4 else v for i, v in enumerate(views)]


def test_what_is_masked_is_neither_learnt_nor_scored(cpu, scene, smudged):
    masked = trained(cpu, smudged)
    unmasked = trained(cpu, [replace(view, mask=None) for view in smudged])
    unseen = scene.views("test")
    assert score(cpu, masked, unseen) > max(score(cpu, unmasked, unseen) + 3, 20)
    clean = [replace(a, mask=b.mask) for a, b in zip(scene.views("train"), smudged, strict=True)]
    splats = masked.model.splats()
    assert evaluate(cpu, splats, smudged, "white") == evaluate(cpu, splats, clean, "white")
    Image.new("L", (40, 40)).save(smudged[1].mask)
    assert evaluate(cpu, splats, smudged, "white").views == 3
    with pytest.raises(InputError, match="nothing is left to score"):
        evaluate(cpu, splats, smudged[1:4], "white")


def test_each_photographs_exposure_is_found(cpu, scene, tmp_path):
    log_gains = np.random.default_rng(0).uniform(-0.4, 0, (12, 3))

    def expose(index, pixels):
        pixels[..., :3] = np.rint(pixels[..., :3] * np.exp(log_gains[index]))

    def expose_evenly(_, pixels):
        pixels[..., :3] = np.rint(pixels[..., :3] * np.exp(log_gains.mean(axis=0)))

    views = retouched(scene.views("train"), tmp_path / "uneven", expose)
    even = retouched(scene.views("train"), tmp_path / "even", expose_evenly)
    fitted = trained(cpu, views, exposure=True)
    found = fitted.snapshot().exposures["log_gains"]
    true = log_gains - log_gains.mean(axis=0)
    # Colours that vary with the direction explain a little of it just as well.
    assert np.linalg.norm(found - true) < np.linalg.norm(true) / 3
    assert score(cpu, fitted, even) > score(cpu, trained(cpu, views), even) + 1


def test_with_every_option_a_resumed_cramped_run_equals_an_unbroken_one(cpu, smudged, tmp_path):
    options = {"steps": 90, "exposure": True, "antialias": True}
    unbroken = trained(cpu, smudged, **options).snapshot()
    first = start(cpu, smudged, pairs=1, **options)
    first.advance(7)
    first._record(100)
    first.advance(30)
    save_checkpoint(tmp_path / "run.npz", first.snapshot(), Source())
    pool = TargetPool(cpu, smudged, resident=False, nbytes=8 * 5 * 40 * 48)
    second = Trainer(cpu, smudged, load_checkpoint(tmp_path / "run.npz")[0], targets=pool)
    second.advance(10**9)
    assert second.snapshot().exposures.tobytes() == unbroken.exposures.tobytes()
    assert second.snapshot().tables.parameters.tobytes() == unbroken.tables.parameters.tobytes()


@pytest.mark.parametrize("backend", ["simulated", "cuda"])
def test_with_every_option_cuda_tracks_the_cpu(request, backend, cpu, smudged):
    devices = cpu, request.getfixturevalue(backend)
    ours, theirs = (start(device, smudged, exposure=True, antialias=True) for device in devices)
    for trainer in (ours, theirs):
        trainer.advance(2)
    assert theirs.loss == pytest.approx(ours.loss, rel=0.01)
    gains = [trainer.snapshot().exposures["log_gains"] for trainer in (ours, theirs)]
    assert np.count_nonzero(gains[0]) == 6
    np.testing.assert_allclose(*gains, atol=1e-4)


def test_antialiased_splats_keep_their_look_from_afar(cpu, scene):
    views = scene.views("train")
    small = [view.shrunk(4) for view in views]
    plain, filtered = trained(cpu, views), trained(cpu, views, antialias=True)
    assert score(cpu, filtered, views) > 25
    assert score(cpu, filtered, small) > score(cpu, plain, small) + 3


def test_a_small_cache_reads_ahead_and_never_holds_more_than_its_size(cpu, scene, monkeypatch):
    views, reads, read = scene.views("train") * 10, [], targets._read_planes
    monkeypatch.setattr(targets, "_read_planes", lambda *a: reads.append(1) or read(*a))
    pool = TargetPool(cpu, views, nbytes=60 * 4 * 40 * 48)
    trainer = start(cpu, views, steps=600, targets=pool)
    assert pool.buffer.shape[0] + pool.ahead == 60
    while not trainer.finished:
        trainer.advance(pool.ahead)
        upcoming = trainer.schedule.views[trainer.step : trainer.step + pool.ahead]
        assert len(pool._reading) <= pool.ahead
        assert all(view in pool._slot_of or (view, 1) in pool._reading for view in upcoming)
    assert len(reads) < 0.8 * 600  # Dropping the view used longest ago would spare a tenth.


def test_near_the_limit_of_memory_growth_stops_and_the_run_goes_on(cpu, scene, monkeypatch, caplog):
    views = scene.views("train")
    trainer = start(cpu, views)
    capacity = trainer.model.capacity
    monkeypatch.setattr(cpu, "free_bytes", lambda: 300_000)
    trainer.advance(10**9)
    assert trainer.model.count == trainer.model.capacity == capacity
    assert caplog.text.count(f"Growth stops at {capacity} splats") == 1
    assert score(cpu, trainer, views) > 21


def test_growth_takes_the_memory_that_is_reckoned(cpu, scene, monkeypatch):
    sizes, allocate = {"held": 0, "peak": 0}, cpu._allocate

    def counted(nbytes):
        memory = allocate(nbytes)
        sizes["held"] += nbytes
        sizes["peak"] = max(sizes.values())
        weakref.finalize(memory, lambda: sizes.update(held=sizes["held"] - nbytes))
        return memory

    monkeypatch.setattr(cpu, "_allocate", counted)
    views, positions = scene.views("train"), np.random.default_rng(0).normal(0, 0.3, (20_000, 3))
    snapshot = Snapshot.at_start(views, Points(positions, positions), Settings(400, 10**6))
    trainer = Trainer(cpu, views, snapshot, pairs=1000)
    monkeypatch.setattr(trainers, "choose_parents", lambda *_: np.int32(np.arange(40_000) // 2))
    reckoned = trainer.model.bytes_to_grow(40_000, trainer._pipeline.bytes_per_splat)
    before = sizes["peak"] = sizes["held"]
    trainer.refine()
    assert 0.8 * reckoned < sizes["peak"] - before <= reckoned
