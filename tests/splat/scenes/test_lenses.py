"""The COLMAP reader and the undistortion, against COLMAP's own."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fucina.splat.scenes import load_scene
from fucina.splat.scenes.images import read_mask, read_pixels
from fucina.splat.scenes.lens import WIDEST
from tests.splat.scenes.writers import write_transforms

pycolmap = pytest.importorskip("pycolmap", reason="the photos extra is not installed")

WIDTH, HEIGHT = 240, 160
CAMERAS = {
    "SIMPLE_PINHOLE": (200, 118, 83),
    "PINHOLE": (200, 190, 118, 83),
    "SIMPLE_RADIAL": (200, 118, 83, -0.15),
    "RADIAL": (200, 118, 83, 0.2, -0.05),
    "OPENCV": (200, 190, 118, 83, -0.2, 0.08, 0.01, -0.02),
    "FULL_OPENCV": (200, 190, 118, 83, -0.2, 0.08, 0.01, -0.02, 0.03, 0.1, -0.04, 0.05),
    "OPENCV_FISHEYE": (150, 140, 118, 83, 0.05, -0.03, 0.02, -0.01),
    "SIMPLE_RADIAL_FISHEYE": (150, 118, 83, 0.05),
    "RADIAL_FISHEYE": (150, 118, 83, 0.05, -0.03),
    "THIN_PRISM_FISHEYE": (150, 140, 118, 83, 0.05, -0.03, 0.01, -0.02, 0.02, -0.01, 0.01, 0.02),
    "SIMPLE_FISHEYE": (150, 118, 83),
    "FISHEYE": (150, 140, 118, 83),
}


def pattern(x, y):
    """Smooth colours, in which a tenth of a pixel shows."""
    waves = np.stack([np.sin(x / 7), np.sin(y / 6), np.sin((x - y) / 11)], axis=-1)
    return 127.5 + 127 * waves


def write_model(folder, model, parameters, text=False):
    """Have COLMAP write a scene of one photograph of the pattern, and return its camera."""
    camera = pycolmap.Camera(
        camera_id=1, model=model, width=WIDTH, height=HEIGHT, params=parameters
    )
    scene = pycolmap.Reconstruction()
    scene.add_camera_with_trivial_rig(camera)
    image = pycolmap.Image(name="a.png", camera_id=1, image_id=1)
    scene.add_image_with_trivial_frame(image, pycolmap.Rigid3d())
    (scene.write_text if text else scene.write_binary)(folder)
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    Image.fromarray(np.rint(pattern(x, y)).astype(np.uint8)).save(folder / "a.png")
    return camera


def sources(theirs, ours):
    """Return where COLMAP's camera shows the ray of each of our pinhole's pixels."""
    y, x = np.mgrid[: ours.height, : ours.width] + 0.5
    rays = np.dstack([(x - ours.cx) / ours.fx, (y - ours.cy) / ours.fy, np.ones_like(x)])
    return theirs.img_from_cam(rays.reshape(-1, 3)).T.reshape(2, *x.shape)


@pytest.mark.parametrize("text", [False, True], ids=["binary", "text"])
@pytest.mark.parametrize("model", CAMERAS)
def test_each_pixel_comes_from_where_colmap_projects_its_ray(tmp_path, model, text):
    theirs = write_model(tmp_path, model, CAMERAS[model], text)
    (view,) = load_scene(tmp_path).views("train")
    x, y = sources(theirs, view.camera)
    pixels = read_pixels(view)
    assert (
        np.abs(pixels[..., :3] - pattern(x.clip(0.5, WIDTH - 0.5), y.clip(0.5, HEIGHT - 0.5))).max()
        < 1.6
    )
    assert (pixels[..., 3] == 255).all()
    margins = [x.min(), y.min(), WIDTH - x.max(), HEIGHT - y.max()]
    assert min(margins) > 0  # No pixel is blank.
    undistorted = pycolmap.undistort_camera(pycolmap.UndistortCameraOptions(), theirs)
    assert view.camera.width * view.camera.height > 0.97 * undistorted.width * undistorted.height


def test_a_shrunk_and_masked_view_is_undistorted_alike(tmp_path):
    theirs = write_model(tmp_path, "OPENCV", CAMERAS["OPENCV"])
    (tmp_path / "masks").mkdir()
    Image.fromarray(np.tile(np.arange(WIDTH) >= 40, (HEIGHT, 1))).save(tmp_path / "masks" / "a.png")
    (view,) = load_scene(tmp_path, max_resolution=171).views("train")
    x, y = sources(theirs, view.camera)
    assert view.camera.width == 171
    assert np.abs(read_pixels(view)[..., :3] - pattern(x, y)).mean() < 0.7
    kept = read_mask(view)
    assert kept[x > 44].all()
    assert not kept[x < 40].any()


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("OPENCV", {"k1": -0.2, "k2": 0.08, "p1": 0.01, "p2": -0.02}),
        ("OPENCV", {"distortion_params": [-0.2, 0.08, 0, 0, 0.01, -0.02]}),
        (
            "OPENCV_FISHEYE",
            {"camera_model": "OPENCV_FISHEYE", "k1": 0.05, "k2": -0.03, "k3": 0.02, "k4": -0.01},
        ),
        ("FISHEYE", {"is_fisheye": True}),
    ],
)
def test_a_frames_own_distortion_in_json_is_colmaps(tmp_path, model, settings):
    write_model(tmp_path, model, CAMERAS[model])
    (expected,) = load_scene(tmp_path).views("train")
    frame = dict(zip(("fl_x", "fl_y", "cx", "cy"), CAMERAS[model], strict=False)) | settings
    write_transforms(tmp_path, ["a.png"], frame, w=WIDTH, h=HEIGHT)
    (view,) = load_scene(tmp_path).views("train")
    assert (view.camera.cx, view.camera.cy) == (expected.camera.cx, expected.camera.cy)
    np.testing.assert_array_equal(read_pixels(view), read_pixels(expected))


@pytest.mark.parametrize(
    ("model", "parameters"),
    [("SIMPLE_FISHEYE", (50, 120, 80)), ("SIMPLE_RADIAL", (150, 120, 80, -0.4))],
)
def test_a_lens_that_sees_behind_itself_or_folds_back_is_cropped(tmp_path, model, parameters):
    theirs = write_model(tmp_path, model, parameters)
    camera = load_scene(tmp_path).views("train")[0].camera
    x, y = sources(theirs, camera)
    assert (np.diff(x, axis=1) > 0).all()
    assert (np.diff(y, axis=0) > 0).all()
    assert WIDTH / 2 < camera.width <= 2 * WIDEST * camera.fx


def test_the_flask_reads_as_colmap_reads_and_undistorts_it(test_data):
    scene = load_scene(test_data / "flask")
    theirs = pycolmap.Reconstruction(test_data / "flask" / "sparse" / "0")
    views = scene.views("train")
    assert len(views) == theirs.num_reg_images() == 101
    for view in views:
        pose = theirs.find_image_with_name(view.path.name).cam_from_world().matrix()
        np.testing.assert_allclose(view.camera.world_to_camera[:3], pose, atol=1e-9)
    points = [[*point.xyz, *point.color / 255] for point in theirs.points3D.values()]
    ours = np.hstack([scene.points.positions, scene.points.colours])
    np.testing.assert_array_equal(np.unique(ours, axis=0), np.unique(points, axis=0))

    bitmap = pycolmap.Bitmap.from_array(np.array(Image.open(views[0].path)))
    picture, pinhole = pycolmap.undistort_image(
        pycolmap.UndistortCameraOptions(), bitmap, theirs.cameras[1]
    )
    camera = replace(
        views[0].camera,
        cx=pinhole.principal_point_x,
        cy=pinhole.principal_point_y,
        width=pinhole.width,
        height=pinhole.height,
    )
    ours = read_pixels(replace(views[0], camera=camera))
    assert np.abs(ours[..., :3] - picture.to_array().astype(int))[2:-2, 2:-2].mean() < 0.5
