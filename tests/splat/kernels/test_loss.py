import numpy as np
import pytest

from fucina.evidence.harness import compare
from fucina.splat.kernels import contracts, reference
from tests.splat.cases import Rig, make_camera, make_step, make_table


def make_pictures(width, height):
    """A render near its target. Both are transparent on the right, where patches are skipped."""
    random = np.random.default_rng(width)
    target = random.integers(256, size=(height, width, 4), dtype=np.uint8)
    image = target / 255 + random.normal(0, 0.1, target.shape)
    image[..., :3] *= image[..., 3:]
    image[:, 50:], target[:, 50:, 3] = 0, 0
    return image.astype(np.float32), target


@pytest.mark.parametrize(("width", "height"), [(1, 1), (7, 70), (64, 64), (141, 37)])
def test_the_loss_and_its_gradient(device, width, height):
    camera = make_camera(width, height)
    rig = Rig(device, make_table(camera, 0), camera)
    image, target = make_pictures(width, height)
    rig.step["target"] = 1
    device.write(rig.canvas.step, rig.step)
    device.write(rig.canvas.image, rig.planes(image))
    targets = rig.harness.upload(np.stack([rig.planes(target // 2), rig.planes(target)]))
    rig.harness.run(rig.canvas.loss(targets))

    truth = reference.Loss(image, target, rig.step[0])
    errors = device.read(rig.canvas.errors).sum(axis=0)
    compare("errors", errors, truth.errors, contracts.LOSS["errors"].tolerance)
    gradient = rig.picture(rig.canvas.image_gradient)
    compare("gradient", gradient, truth.gradient, contracts.LOSS["image_gradient"].tolerance)


def test_the_references_gradient_is_that_of_finite_differences():
    image, target = make_pictures(14, 9)
    step, image = make_step(make_camera(14, 9))[0], image.astype(np.float64)
    gradient = reference.Loss(image, target, step).image_gradient
    for index in np.random.default_rng(0).choice(image.size, 40, replace=False):
        nudge = 1e-6 * (np.arange(image.size) == index).reshape(image.shape)
        above, below = (reference.Loss(image + d, target, step).value for d in (nudge, -nudge))
        assert (above - below) / 2e-6 == pytest.approx(gradient.flat[index], rel=1e-4, abs=1e-9)
