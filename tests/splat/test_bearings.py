import json
from dataclasses import replace

import numpy as np
import pytest

from fucina.errors import InputError
from fucina.splat.bearings import UP, Bearings, find_up, parse_axis
from fucina.splat.formats import load_with_bearings, save
from fucina.splat.kernels import reference
from fucina.splat.motion import flipped, moved
from fucina.splat.pictures import render_depth
from fucina.splat.renderer import Renderer
from fucina.splat.splats import Splats
from tests.splat.formats.likeness import make_splats

SPLATS = replace(make_splats(), scales=make_splats().scales + 1.5)
CAMERA = Bearings.of_points(SPLATS.means).camera(64, 48)


def motion_of(quat, shift=(0, 0, 0)):
    return np.vstack([np.c_[reference.rotations(np.array([quat], float))[0], shift], (0, 0, 0, 1)])


def carried(camera, motion):
    return replace(camera, world_to_camera=camera.world_to_camera @ np.linalg.inv(motion))


def assert_same_look(cpu, splats, motion):
    before = Renderer(cpu, SPLATS, 64, 48).render(CAMERA)
    after = Renderer(cpu, splats, 64, 48).render(carried(CAMERA, motion))
    assert before.std() > 0.1
    assert np.quantile(np.abs(after - before), 0.99) < 1e-4


@pytest.mark.parametrize("quat", [(0.8, 0.3, -0.4, 0.2), (0, 1, 0, 0), (0, 1, -2, 3), (1, 0, 0, 0)])
def test_moved_splats_look_the_same_to_a_camera_that_moves_with_them(cpu, quat):
    motion = motion_of(quat, (1, -2, 3))
    assert_same_look(cpu, moved(SPLATS, motion), motion)


@pytest.mark.parametrize("signs", [(1, -1, -1), (-1, 1, 1), (-1, -1, -1)])
def test_so_do_mirrored_ones(cpu, signs):
    assert_same_look(cpu, flipped(SPLATS, signs), np.diag([*signs, 1.0]))


@pytest.mark.parametrize(("views", "degrees"), [(slice(None), 1), (slice(0, 12, 5), 2)])
def test_up_comes_from_the_cameras_however_the_scene_lies(scene, views, degrees):
    motion = motion_of((0.1, 0.9, -0.4, 0.2), (5, 6, 7))
    cameras = [carried(view.camera, motion) for view in scene.views("train")[views]]
    assert find_up(cameras) @ motion[:3, 2] > np.cos(np.radians(degrees))
    centre = Bearings.of_cameras(cameras, motion[None, :3, 3]).centre
    np.testing.assert_allclose(centre, motion[:3] @ (0, 0, 0.15, 1), atol=0.01)


def test_an_object_is_framed_whole_and_a_far_background_is_not():
    figure = np.random.default_rng(0).triangular(-1, 0, 1, (5000, 3)) * (0.2, 1, 0.2)
    bearings = Bearings.of_points(figure)
    assert all(camera.project(figure)[1].all() for camera in bearings.orbit(4, 64, 48))
    assert Bearings.of_points(np.vstack([figure, 100 * figure[:100]])).distance < bearings.distance


def test_an_orbit_keeps_its_height_and_faces_the_centre():
    bearings = Bearings.of_points(SPLATS.means + 10, parse_axis(" +Z"))
    cameras = bearings.orbit(8, 64, 48)
    eyes = np.array([camera.eye for camera in cameras])
    np.testing.assert_allclose(eyes[0], bearings.eye)
    np.testing.assert_allclose(eyes[:, 2], bearings.eye[2])
    np.testing.assert_allclose(eyes.mean(axis=0)[:2], bearings.centre[:2])
    for camera in cameras:
        (centre, above), _ = camera.project(
            np.array([bearings.centre, bearings.centre + bearings.up])
        )
        np.testing.assert_allclose([*centre, above[0]], (32, 24, 32))
        assert above[1] < 24
    with pytest.raises(InputError, match="Up must be"):
        parse_axis("north")


@pytest.mark.filterwarnings("error")
def test_absurd_splats_and_cameras_still_get_notes(tmp_path):
    splats = replace(SPLATS, means=np.full_like(SPLATS.means, 1e20), sh=SPLATS.sh.copy())
    splats.sh[0] = np.inf
    wide = Bearings.of_cameras([replace(CAMERA, fx=1e-20, fy=1e-20)], SPLATS.means)
    for bearings in (Bearings.of_points(splats.means), wide):
        assert save(tmp_path / "a.ply", *bearings.levelled(splats)) == len(splats) - 1
        assert load_with_bearings(tmp_path / "a.ply")[1].distance > 0


def test_unfit_notes_are_ignored_with_a_warning(tmp_path, caplog):
    path, notes = tmp_path / "a.ply", tmp_path / "a.ply.fucina.json"
    save(path, SPLATS, Bearings.of_points(SPLATS.means))
    text = notes.read_text()
    keys = "version splats antialiased up centre eye field_of_view rotation translation"
    assert " ".join(json.loads(text)) == keys
    notes.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    np.testing.assert_array_equal(load_with_bearings(path)[1].up, UP)
    for unfit in (
        text[:50],
        text.replace("600", "601", 1),
        text.replace('"version": 1', '"version": 2'),
    ):
        caplog.clear()
        notes.write_text(unfit)
        assert load_with_bearings(path)[1] is None
        assert "Ignored" in caplog.text
    save(path, SPLATS)
    assert not notes.exists()


@pytest.mark.parametrize("unit", [0.01, 1, 1000])
def test_depth_is_blended_as_colours_are(cpu, unit):
    """A half transparent splat 2 units away, before an opaque one at 6."""
    camera = replace(CAMERA, world_to_camera=np.eye(4), cx=32.5, cy=24.5)
    means, scales = unit * np.array([[0, 0, 2], [0, 0, 6]]), np.full((2, 3), np.log(0.3 * unit))
    splats = Splats(means, scales, np.eye(4)[:2], [0, 20], np.zeros((2, 1, 3)))
    depth = render_depth(Renderer(cpu, splats, 64, 48), splats, camera)
    assert depth.dtype == np.float32
    assert depth[24, 32] == pytest.approx(4 * unit, rel=1e-3)
    assert depth[0, 0] == 0
