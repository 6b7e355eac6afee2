import numpy as np
import pytest

import fucina
from fucina.errors import InputError
from fucina.splat import Frame, Splats
from fucina.splat.camera import Camera
from fucina.splat.evidence.rig import make_camera, make_table
from fucina.splat.kernels import layout, reference
from fucina.splat.renderer import Renderer

NAMES = ("means", "scales", "quats", "opacities", "sh")
CAMERA = make_camera(30, 20)
EVERY_DEVICE = ["cpu", "portable", "simulated", "cuda", "webgpu"]


def arguments(**changes):
    splats = layout.from_table(make_table(CAMERA, 50))
    intrinsics = [[CAMERA.fx, 0, CAMERA.cx], [0, CAMERA.fy, CAMERA.cy], [0, 0, 1]]
    camera = {"world_to_camera": CAMERA.world_to_camera, "intrinsics": intrinsics}
    return splats.arrays() | camera | {"width": 30, "height": 20, "device": "cpu"} | changes


@pytest.mark.parametrize("device", EVERY_DEVICE, indirect=True)
def test_the_picture_and_gradients_are_gsplats(device, test_data):
    case = np.load(test_data / "raster" / "gsplat_case.npz")
    height, width, _ = case["image"].shape
    camera = Camera.from_matrices(case["world_to_camera"], case["intrinsics"], width, height)
    frame = Frame(device, Splats(*(case[name] for name in NAMES)), camera)

    errors = np.abs(frame.image - case["image"]).max(axis=2)
    assert np.quantile(errors, 0.999) <= 1e-4
    assert errors.max() <= 5e-3
    gradients = frame.backward(case["grad_image"])
    for name in NAMES:
        expected = case[f"grad_{name}"]
        assert np.linalg.norm(gradients[name] - expected) <= 1e-3 * np.linalg.norm(expected), name


@pytest.mark.parametrize("harmonics", [1, 4, 9, 16])
def test_rasterize_takes_any_degree_and_frames_are_independent(harmonics):
    given = arguments()
    given["sh"] = given["sh"][:, :harmonics].astype(np.float64)
    frame = fucina.splat.rasterize(**given)
    fucina.splat.rasterize(**arguments(width=np.int64(9), height=np.int32(8)))
    truth = reference.Picture(layout.to_table(Splats(*(given[name] for name in NAMES))), CAMERA)
    assert frame.image.dtype == np.float32
    np.testing.assert_allclose(frame.image, truth.image, atol=1e-4)

    once, again = (frame.backward(np.ones((20, 30, 4))) for _ in range(2))
    expected = layout.from_table(truth.backward(np.ones((20, 30, 4)))[0], harmonics).arrays()
    for name in NAMES:
        np.testing.assert_array_equal(once[name], again[name])
        np.testing.assert_allclose(once[name], expected[name], atol=1e-3 * np.abs(once[name]).max())


def test_no_splats_give_an_empty_picture():
    frame = fucina.splat.rasterize(**arguments(**{name: arguments()[name][:0] for name in NAMES}))
    assert frame.image.shape == (20, 30, 4)
    assert not frame.image.any()
    assert frame.backward(frame.image)["sh"].shape == (0, 16, 3)


@pytest.mark.parametrize("device", EVERY_DEVICE, indirect=True)
def test_a_renderer_makes_room_for_more_pairs(device):
    camera = make_camera(200, 130)
    table = make_table(camera, 30)
    table[:, layout.SCALES : layout.QUATS] += 2
    renderer = Renderer(device, layout.from_table(table), 200, 130)
    first = renderer.forward
    image = renderer.render(camera)
    assert renderer.forward is not first
    assert np.quantile(np.abs(image - reference.Picture(table, camera).image), 0.999) < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": np.zeros((49, 3))}, r"scales must have the shape \[50, 3\], not \[49, 3\]"),
        ({"sh": np.zeros((50, 5, 3))}, "sh must have the shape"),
        ({"means": "far"}, "means must be an array of numbers"),
        ({"opacities": np.where(np.arange(50) == 7, np.nan, 0)}, "Splat 7 holds NaN"),
        ({"antialias": "no"}, "antialias must be True or False"),
        ({"width": 0}, "sides must be whole numbers"),
        ({"height": 10**9}, "from 1 to 16,384"),
        ({"width": 2.5}, "sides must be whole numbers"),
        ({"intrinsics": np.eye(4)}, "intrinsics must be"),
        ({"intrinsics": np.diag([-1, 1, 1])}, "Focal lengths must be positive"),
        ({"world_to_camera": np.diag([1, 1, 0, 1])}, "singular"),
        ({"world_to_camera": CAMERA.world_to_camera.T}, "transposed"),
        ({"world_to_camera": np.full((4, 4), np.nan)}, "not finite"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        fucina.splat.rasterize(**arguments(**changes))


def test_a_bad_gradient_is_refused():
    frame = fucina.splat.rasterize(**arguments())
    with pytest.raises(InputError, match=r"\[20, 30, 4\], not \[20, 30, 3\]"):
        frame.backward(np.ones((20, 30, 3)))
    with pytest.raises(InputError, match="NaN"):
        frame.backward(np.full((20, 30, 4), np.nan))
