"""Sizes at which an index of 32 bits, or memory that grows with the photographs, would show."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from fucina.splat.bearings import Bearings
from fucina.splat.kernels import layout
from fucina.splat.kernels.adjustment import adjusted_loss
from fucina.splat.kernels.canvas import Canvas
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.motion import moved
from fucina.splat.renderer import Renderer
from tests.splat.formats.likeness import make_splats


@pytest.fixture(params=["cpu", "cuda"])
def roomy(request):
    """On the CPU, the zeros of a large buffer take no memory."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("masked", [False, True])
def test_a_photograph_past_2_to_the_31_bytes_of_the_cache_gives_the_same_loss(roomy, masked):
    canvas, random = Canvas(roomy, Launcher(roomy.backend), 64, 64), np.random.default_rng(0)
    last = 2**31 // 64**2
    targets = roomy.allocate((last + 1, 4, 64, 64), np.uint8)
    masks = roomy.allocate((last + 1, 64, 64), np.uint8) if masked else None
    program = roomy.record(adjusted_loss(canvas, targets, masks, None))
    photograph = random.integers(256, size=(1, 4, 64, 64), dtype=np.uint8)
    image, errors = random.random((4, 64, 64), np.float32), []
    for slot in (last, 1):
        step = np.zeros(1, layout.STEP)
        step["width"], step["height"], step["target"] = 64, 64, slot
        roomy.write(canvas.step, step)
        roomy.write(canvas.image, image)
        roomy.write(targets[slot : slot + 1], photograph)
        if masked:
            roomy.write(masks[slot : slot + 1], photograph[:, 0] // 128)
        program.replay()
        errors.append(roomy.read(canvas.errors))
    assert errors[0].any()
    np.testing.assert_array_equal(*errors)


@pytest.mark.slow
def test_splats_past_2_to_the_31_bytes_give_the_same_picture(roomy):
    shift = np.eye(4)
    shift[2, 3] = 100  # The splats before them are zeros, and so behind the camera.
    splats = moved(make_splats(4 * layout.GROUP), shift)
    camera, renderer = (
        Bearings.of_points(splats.means).camera(64, 48),
        Renderer(roomy, splats, 64, 48),
    )
    expected, last = renderer.render(camera), layout.to_groups(layout.to_table(splats))
    before = 2**31 // last[0].nbytes + 1
    parameters = roomy.allocate((before + len(last), *last.shape[1:]), np.float32)
    roomy.write(parameters[before:], last)
    renderer.follow(parameters, before * layout.GROUP + len(splats))
    assert expected.max() > 0.1
    np.testing.assert_array_equal(renderer.render(camera), expected)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_two_thousand_photographs_take_no_more_memory_than_their_cache(small_scene, tmp_path):
    side, cache = 192, 32 << 20  # Decoded, they are nine times the cache.
    document = json.loads((small_scene / "transforms_train.json").read_text())
    poses = document["frames"]

    def peak(count):
        document["frames"] = [
            poses[index % len(poses)] | {"file_path": f"{index}.png"} for index in range(count)
        ]
        (tmp_path / "transforms.json").write_text(json.dumps(document))
        options = f"--steps {count} --max-splats 500 --image-cache {cache} --device cpu --overwrite"
        command = [sys.executable, "-m", "fucina", "splat", "train", tmp_path, "-o", tmp_path]
        with subprocess.Popen([*command, *options.split()]) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return 1024 * usage.ru_maxrss

    for index, photograph in enumerate(sorted((small_scene / "train").iterdir())):
        Image.open(photograph).resize((side, side)).save(tmp_path / f"{index}.png")
    for index in range(len(poses), 2000):
        (tmp_path / f"{index}.png").hardlink_to(tmp_path / f"{index % len(poses)}.png")
    peak(1)  # The compiler's memory would count.
    assert peak(2000) - peak(len(poses)) < 1.25 * cache
