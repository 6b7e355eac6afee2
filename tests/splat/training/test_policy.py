"""The schedule, the start and refinement: the parts of training that need no device."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fucina.errors import InputError, NumericalError
from fucina.splat.evidence.rig import make_camera
from fucina.splat.scenes import Points
from fucina.splat.training.recipe import Recipe, Schedule, Settings
from fucina.splat.training.refinement import Survey, choose_parents
from fucina.splat.training.start import initial_splats, scene_size, warn_of_awkward_units

RECIPE = Recipe()


def children(opacities, scores, extents, progress=0.1, limit=10**6):
    survey = Survey(*np.float32(np.broadcast_arrays(opacities, scores, extents)))
    parents = choose_parents(survey, RECIPE, progress, limit, np.random.default_rng(0))
    assert (np.diff(parents) >= 0).all()
    return np.bincount(parents, minlength=len(survey.scores))


def test_the_transparent_make_way_for_children_of_the_opaque_that_showed():
    counts = children([0.001, 0, 0.9, 0.9, 0.9], 0, [0.1, 0.1, 0, 0.1, 0.1])
    assert counts.tolist() == [0, 0, 1, 2, 2]


def test_a_share_of_the_strained_split_while_growth_lasts_and_the_most_strained_first():
    scores = np.repeat([0.5, 1.1, 50], 400) * RECIPE.grow_score
    calm, mild, severe = (children(0.5, scores, 0.01) - 1).reshape(3, 400).sum(axis=1)
    assert (calm, mild + severe) == (0, round(800 * RECIPE.grow_share))
    assert severe > 10 * mild
    assert (children(0.5, scores, 0.01, progress=0.9) == 1).all()
    assert children(0.5, scores, 0.01, limit=1210).sum() == 1210


def test_the_oversized_split_at_any_time():
    assert children(0.5, 0, [0.1, 0.8], progress=0.9).tolist() == [1, 2]


def test_nothing_left_is_an_error():
    with pytest.raises(NumericalError, match="Every splat"):
        children([0, 0.001], 0, 0)


@pytest.mark.parametrize("steps", [1, 40, 5000, 30_000])
def test_a_run_of_any_length_ends_finished(steps):
    schedule = Schedule(Settings(steps), RECIPE, [make_camera(800, 600)] * 7, scene_size=3.0)
    first, last = schedule.plan(0, 1)[0], schedule.plan(steps - 1, steps)[0]
    assert (last["width"], last["height"]) == (800, 600)
    assert last["l1_weight"] * 800 * 600 * 3 == pytest.approx(0.8)
    assert not schedule.refines_after(steps)
    if steps > 1:
        assert first["width"] == 200
        assert last["mean_rate"] < 0.02 * first["mean_rate"]
        assert last["scale_rate"] < 0.02 * first["scale_rate"]
        assert sorted(schedule.views[7:14]) == list(range(7))


def test_the_limit_on_splats_follows_the_pixels_and_opens_gradually():
    cameras = [make_camera(600, 500)] * 200
    assert RECIPE.budget(Settings(), cameras) == 400_000
    assert 150_000 < RECIPE.budget(Settings(steps=7500), cameras) < 200_000
    assert RECIPE.budget(Settings(max_splats=10**7), cameras) == 10**7
    schedule = Schedule(Settings(), RECIPE, cameras, scene_size=1.0)
    limits = [schedule.most_splats(step) for step in (0, 7500, 15_000, 29_000)]
    assert limits == [80_000, 240_000, 400_000, 400_000]


@pytest.mark.parametrize("bad", [{"steps": 0}, {"steps": 1.5}, {"max_splats": 0}, {"seed": -1}])
def test_bad_settings_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Settings(**bad)


def test_a_run_starts_from_the_finite_points_of_a_scene(scene):
    grid = np.mgrid[:6, :6, :6].reshape(3, -1).T * 0.1
    positions = np.vstack([grid, (np.nan, 0, 0)])
    splats = initial_splats(scene.views("train"), Points(positions, positions), Settings(), RECIPE)
    assert sorted(splats.means.tolist()) == sorted(np.float32(grid).tolist())
    np.testing.assert_allclose(0.5 + 0.2820948 * splats.sh[:, 0], splats.means, atol=1e-6)
    assert np.linalg.norm(np.diff(splats.means, axis=0), axis=1).mean() < 0.2
    assert 0.02 < np.median(np.exp(splats.scales)) < 0.1


def test_a_random_start_lies_within_the_silhouettes(scene):
    means = initial_splats(scene.views("train"), Points(), Settings(), RECIPE).means
    assert len(means) > 100
    assert np.quantile(np.linalg.norm(means, axis=1), 0.95) < 1.3  # The disc's radius is 1.15.


def test_a_random_start_without_silhouettes_reaches_a_far_background(scene, tmp_path):
    Image.new("RGB", (40, 40), "grey").save(tmp_path / "opaque.png")
    views = [replace(view, path=tmp_path / "opaque.png") for view in scene.views("train")]
    means = initial_splats(views, Points(), Settings(), RECIPE).means
    near, far = np.quantile(np.linalg.norm(means, axis=1), (0.3, 0.97))
    assert near < 2 < 20 < far
    assert scene_size(100 * means, [view.camera for view in views]) == pytest.approx(2 * 3.7)


@pytest.mark.parametrize(
    ("scale", "shift", "advice"), [(1000, 0, ""), (0.002, 0, "Scale"), (1, 4e6, "Move")]
)
def test_units_that_would_spoil_a_run_are_named(scene, caplog, scale, shift, advice):
    cameras = []
    for view in scene.views("train"):
        pose = view.camera.world_to_camera.copy()
        pose[:3, 3] = -pose[:3, :3] @ (scale * view.camera.eye + shift)
        cameras.append(replace(view.camera, world_to_camera=pose))
    warn_of_awkward_units(cameras)
    assert len(caplog.records) == bool(advice)
    assert advice in caplog.text


def test_one_view_is_enough_to_start(scene):
    view = scene.views("train")[0]
    splats = initial_splats([view], Points(), Settings(), RECIPE)
    assert splats.finite().all()
    assert view.camera.project(splats.means)[1].all()
