import json
import logging
import shutil
import sys
from unittest.mock import ANY

import numpy as np
import pycolmap
import pytest
from PIL import Image

import fucina.splat.photos
from fucina.errors import InputError, UnsupportedError
from fucina.splat import train
from fucina.splat.bearings import UP, find_up
from fucina.splat.scenes import load_scene
from tests.splat.photos.cameras import texture, write_video

QUICK = {"steps": 3, "max_resolution": 640, "device": "cpu", "threads": 2}


@pytest.fixture(scope="module")
def flask(test_data):
    return load_scene(test_data / "flask").views("train")[:16:2]


@pytest.fixture
def photographs(flask, tmp_path):
    for view in flask:
        shutil.copy(view.path, tmp_path)
    return tmp_path


def layout(views):
    """The distances between the cameras, which no choice of axes or units changes."""
    eyes = np.array([view.camera.eye for view in views])
    distances = np.linalg.norm(eyes[:, None] - eyes, axis=2)
    return distances / distances.mean()


def solved(folder):
    return load_scene(folder / "scene").views("train")


def assert_solved(folder, truth):
    views = solved(folder)
    np.testing.assert_allclose(layout(views), layout(truth), atol=0.1)
    assert find_up([view.camera for view in views]) @ UP > 0.999


@pytest.mark.usefixtures("photographs")
def test_photographs_alone_get_poses_that_are_kept(flask, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fucina")
    texture(size=(400, 304)).save(tmp_path / "unrelated.png")
    train(tmp_path, tmp_path / "out", **QUICK)
    assert "Placed 8 of 9 images" in caplog.text
    assert_solved(tmp_path / "out", flask)

    caplog.clear()
    train(tmp_path, tmp_path / "out", overwrite=True, **QUICK)
    assert "Using the poses" in caplog.text
    for path in (tmp_path / "out" / "splats.ply", tmp_path / "unrelated.png"):
        path.unlink()
    with pytest.raises(InputError, match="poses of other pictures"):
        train(tmp_path, tmp_path / "out", **QUICK)
    label = tmp_path / "out" / "scene" / "capture.json"
    stored = json.loads(label.read_text())
    assert stored == {"version": 1, "digest": ANY, "max_resolution": 640, "frames": None}
    label.write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(InputError, match="poses from a later release"):
        train(tmp_path, tmp_path / "out", **QUICK)


def test_so_does_a_video_and_the_same_each_time(flask, tmp_path):
    video = write_video(tmp_path / "walk.mov", [Image.open(view.path) for view in flask], -90)
    for name in ("first", "second"):
        train(video, tmp_path / name, **QUICK)
    assert_solved(tmp_path / "first", flask)
    first, second = (layout(solved(tmp_path / name)) for name in ("first", "second"))
    np.testing.assert_allclose(first, second, atol=1e-6)


def misplace(monkeypatch, wrong):
    """Give these attempts a wrong lens and scattered cameras. Return the seeds of all."""
    attempts, real, random = [], pycolmap.incremental_mapping, np.random.default_rng(0)

    def mapping(database, images, output, options, **callbacks):
        models = real(database, images, output, options)
        for model in models.values() if len(attempts) in wrong else ():
            for lens in model.cameras.values():
                lens.focal_length /= 3
            for point in list(model.point3D_ids())[::2]:
                model.delete_point3D(point)
            for frame in model.reg_frame_ids():
                model.frame(frame).rig_from_world.translation += 5 * random.standard_normal(3)
        attempts.append(options.random_seed)
        return models

    monkeypatch.setattr(pycolmap, "incremental_mapping", mapping)
    return attempts


@pytest.mark.parametrize("wrong", [{0}, {1}, {0, 1}])
def test_images_are_placed_until_two_attempts_agree(
    flask, photographs, monkeypatch, capfd, caplog, wrong
):
    seeds, out = misplace(monkeypatch, wrong), photographs / "out"
    train(photographs, out, **QUICK)
    assert len(seeds) >= 2 + len(wrong)
    assert seeds[0] != seeds[2]
    assert_solved(out, flask)
    (lens,) = pycolmap.Reconstruction(out / "scene" / "sparse" / "0").cameras.values()
    assert 400 < lens.focal_length < 700
    assert 0 < abs(lens.params[-1]) < 0.2
    assert "may be wrong" not in caplog.text
    assert ".cc:" not in capfd.readouterr().err


def test_poses_that_no_attempt_confirms_come_with_a_warning(
    flask, photographs, monkeypatch, caplog
):
    misplace(monkeypatch, wrong={0, 1, 3, 4, 5})
    train(photographs, photographs / "out", **QUICK)
    assert "No two of 6 attempts placed the images alike" in caplog.text
    assert_solved(photographs / "out", flask)


@pytest.mark.slow
def test_a_whole_walk_gets_its_true_poses(test_data, tmp_path):
    """Fitting the lens from the start places every frame of this video, and all wrongly."""
    truth = load_scene(test_data / "flask").views("train")
    video = write_video(tmp_path / "walk.mov", [Image.open(view.path) for view in truth])
    train(video, tmp_path / "out", **QUICK | {"max_resolution": 960})
    np.testing.assert_allclose(layout(solved(tmp_path / "out")), layout(truth), atol=0.2)


@pytest.fixture
def blank(tmp_path):
    for index in range(3):
        Image.new("RGB", (64, 48)).save(tmp_path / f"{index}.jpg")
    return tmp_path


def test_pictures_of_nothing_get_advice_and_leave_nothing_behind(blank):
    with pytest.raises(InputError, match="could not be placed"):
        train(blank, blank / "out", **QUICK)
    assert not list((blank / "out").iterdir())


@pytest.mark.parametrize("label", [None, "[]", '{"version": 1, "app": "a scanner"}'])
def test_a_folder_of_the_users_is_never_replaced(blank, label):
    (blank / "out" / "scene").mkdir(parents=True)
    if label:
        (blank / "out" / "scene" / "capture.json").write_text(label)
    with pytest.raises(InputError, match="is in the way"):
        train(blank, blank / "out", overwrite=True, **QUICK)


def test_the_missing_extra_is_named(blank, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    monkeypatch.delitem(sys.modules, "fucina.splat.photos.poses", raising=False)
    monkeypatch.delattr(fucina.splat.photos, "poses", raising=False)
    with pytest.raises(UnsupportedError, match=r"photos extra.*pip install .*pycolmap"):
        train(blank, blank / "out", **QUICK)
