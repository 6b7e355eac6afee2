"""The kernels that take AVX-512 give the bits of their AVX2 forms."""

import pytest

from fucina.evidence.harness import Harness
from fucina.evidence.variants import Choices
from fucina.splat.evidence.rig import Rig, make_camera, make_pictures, make_table
from fucina.splat.kernels import layout
from fucina.splat.kernels.variants import stages


@pytest.mark.parametrize("variants", [{}, pytest.param({"splats": "f16"}, marks=pytest.mark.slow)])
@pytest.mark.parametrize("width", [1, 72, 141])
def test_projection_and_loss_have_the_same_bits(cpu, avx2, width, variants):
    camera, (image, target), results = make_camera(width, 70), make_pictures(width, 70), []
    for device in (cpu, avx2):
        harness = Harness(device, Choices(stages("cpu"), variants))
        rig = Rig(harness, make_table(camera, 203), camera)
        device.write(rig.canvas.image, rig.planes(image))
        projection = rig.pipeline.forward()[0]
        rig.run(projection, *rig.canvas.loss(harness.upload(rig.planes(target)[None])))
        keys = device.read(projection.buffers["depth_keys"])[:203]
        footprints = device.read(projection.buffers["footprints"])[:203][keys != layout.HIDDEN]
        assert len(footprints)
        errors, gradient = device.read(rig.canvas.errors), rig.picture(rig.canvas.image_gradient)
        results.append([each.tobytes() for each in (keys, footprints, errors, gradient)])
    assert results[0] == results[1]
