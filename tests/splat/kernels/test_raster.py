"""Projection, tile lists and blending, forward and backward, against the float64 reference."""

import numpy as np
import pytest

from fucina.device.cpu import CCompiler, CpuDevice
from fucina.evidence.harness import compare
from fucina.splat.kernels import contracts, layout, reference
from fucina.splat.kernels.launcher import Variants
from tests.splat.cases import Rig, make_camera, make_table, place

PARTS = {"means": (0, 3), "scales": (3, 6), "quats": (6, 10), "opacity": (10, 11), "sh": (11, 59)}


def check_both_ways(device, table, camera, **options):
    rig, truth = Rig(device, table, camera, **options), reference.Picture(table, camera)
    rig.step["background"] = 0
    device.write(rig.canvas.step, rig.step)
    gradient = np.random.default_rng(1).normal(size=truth.image.shape).astype(np.float32)
    device.write(rig.canvas.image_gradient, rig.planes(gradient))
    rig.harness.run(*rig.pipeline.forward(), *rig.pipeline.backward())

    assert not rig.state()["overflow"]
    tolerance = contracts.BLEND_FORWARD["image"].tolerance
    compare("image", rig.picture(rig.canvas.image), truth.image, tolerance)
    ours, (expected, _) = rig.table(rig.pipeline.gradients), truth.backward(gradient)
    tolerance = contracts.PROJECT_BACKWARD["gradients"].tolerance
    for name, (first, end) in PARTS.items():
        compare(name, ours[:, first:end], expected[:, first:end], tolerance)
    assert not device.read(rig.pipeline.sums).view(np.float32).any()
    return rig, truth


@pytest.mark.parametrize(("width", "height", "count"), [(1, 1, 5), (45, 27, 203), (16, 131, 64)])
def test_any_size_of_image(device, width, height, count):
    camera = make_camera(width, height)
    _, truth = check_both_ways(device, make_table(camera, count), camera)
    assert truth.image.any()


@pytest.mark.slow
def test_the_scalar_build_that_the_benchmark_compares_with():
    camera = make_camera(45, 27)
    with CpuDevice(1, CCompiler(portable=True, flags=["-DSIMD_SCALAR"])) as scalar:
        check_both_ways(scalar, make_table(camera, 203), camera)


@pytest.mark.parametrize("scope", ["warp", "pixel"])
@pytest.mark.parametrize("backend", ["simulated", "cuda"])
def test_the_other_ways_to_sum_on_a_gpu(request, backend, scope):
    camera = make_camera(21, 13)
    device = request.getfixturevalue(backend)
    check_both_ways(device, make_table(camera, 70), camera, variants=Variants(backward=scope))


@pytest.mark.parametrize("count", [0, 40])
def test_no_visible_splat(device, count):
    camera = make_camera(20, 12)
    table = make_table(camera, count)
    table[0::2, :3] = place(camera, np.full((count // 2, 2), 6), np.linspace(-2, 0.009, count // 2))
    table[1::2, layout.OPACITY] = -6
    rig, truth = check_both_ways(device, table, camera)
    assert rig.state()["pairs"] == 0
    assert not truth.image.any()


def test_one_splat_over_the_whole_screen(device):
    camera = make_camera(290, 70)
    table = make_table(camera, 1)
    table[0, :6] = (*place(camera, [[100, 30]], 2)[0], 1.0, 1.5, 0.7)
    table[0, layout.OPACITY] = 9  # Alpha is capped near its centre.
    rig, truth = check_both_ways(device, table, camera)
    shapes = rig.canvas.launcher.shapes
    assert rig.state()["pairs"] == -(-290 // shapes.tile_width) * -(-70 // shapes.tile_height)
    assert truth.image[..., 3].max() == 0.999


def test_long_thin_splats(device):
    camera = make_camera(64, 48)
    table = make_table(camera, 30)
    table[:, layout.SCALES : layout.QUATS] = (2, -9, -9)
    check_both_ways(device, table, camera)


def test_pixels_end_behind_opaque_splats(device):
    camera = make_camera(24, 24)
    table = make_table(camera, 150)
    table[:, layout.SCALES : layout.QUATS] += 1.8
    _, truth = check_both_ways(device, table, camera)
    assert np.median(truth.image[..., 3]) > 0.999


def test_a_hundred_thousand_splats_in_one_tile(device):
    """The crowd ends the pixels of one corner, so the walk goes on to the splat behind it."""
    camera, count = make_camera(8, 8), 100_000
    table = np.tile(make_table(camera, 1), (count, 1))
    depths = np.random.default_rng(0).permutation(np.linspace(1, 4, count))
    table[:, :3] = place(camera, np.full((count, 2), 1.5), depths)
    table[:, layout.SCALES : layout.QUATS] = -9
    table[:, layout.OPACITY] = -2
    table[:, layout.SH] = depths
    table[0, :6] = (*place(camera, [[6, 6]], 5)[0], -0.5, -0.6, -0.7)
    rig = Rig(device, table, camera, pairs=count)
    rig.step["background"] = 0
    device.write(rig.canvas.step, rig.step)
    device.write(rig.canvas.image_gradient, rig.planes(np.ones((8, 8, 4), np.float32)))
    rig.harness.run(*rig.pipeline.forward(), *rig.pipeline.backward())

    assert rig.state()["pairs"] == count
    showing = np.union1d(np.argsort(depths)[:2500], [0])  # The rest reach only ended pixels.
    truth = reference.Picture(table[showing], camera)
    tolerance = contracts.BLEND_FORWARD["image"].tolerance
    compare("image", rig.picture(rig.canvas.image), truth.image, tolerance)
    expected = np.zeros(table.shape)
    expected[showing], _ = truth.backward(np.ones((8, 8, 4)))
    assert expected[0, : layout.SH].all()
    tolerance = contracts.PROJECT_BACKWARD["gradients"].tolerance
    compare("gradients", rig.table(rig.pipeline.gradients), expected, tolerance)


def test_tile_lists_are_sorted_and_hold_the_ellipses_and_no_more(device):
    camera = make_camera(150, 140)
    table = make_table(camera, 300)
    table[100:110, :3] = table[100, :3]  # Equal depths keep the order of the splats.
    rig = Rig(device, table, camera)
    rig.harness.run(*rig.pipeline.forward())
    pairs, shapes = rig.state()["pairs"], rig.canvas.launcher.shapes
    tiles, splats = (device.read(buffer[:pairs]) for buffer in rig.pipeline.by_tile.sorted)
    keys, ranked = (device.read(buffer[:300]) for buffer in rig.pipeline.by_depth.sorted)
    key_of = keys[np.argsort(ranked)]

    np.testing.assert_array_equal(ranked, np.argsort(key_of, kind="stable"))
    np.testing.assert_array_equal(np.lexsort((splats, key_of[splats], tiles)), np.arange(pairs))
    starts = np.searchsorted(tiles, np.arange(rig.canvas.tiles + 1))
    rig.harness.expect(rig.pipeline.tile_starts, starts)

    truth = reference.Picture(table, camera)
    shown = key_of != layout.HIDDEN
    np.testing.assert_allclose(key_of[shown].view(np.float32), truth.depths[shown], rtol=1e-5)
    reached = set()
    for splat in np.flatnonzero(truth.depths > 0):
        rows, columns = np.nonzero(truth.alpha(splat))
        across = -(-camera.width // shapes.tile_width)
        own = rows // shapes.tile_height * across + columns // shapes.tile_width
        reached |= {(tile, splat) for tile in np.unique(own)}
    listed = set(zip(tiles, splats, strict=True))
    assert reached <= listed
    assert len(listed) == pairs <= 1.04 * len(reached)  # An ellipse may pass between pixels.
