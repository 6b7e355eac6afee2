"""Checks of projection, sorting, tile lists and blending, against the float64 reference."""

import numpy as np

from fucina.device import Tolerance
from fucina.device.buffer import Array, ceil_div
from fucina.device.contract import EXACT
from fucina.evidence.harness import Harness, compare
from fucina.splat.camera import Camera
from fucina.splat.evidence.rig import (
    Rig,
    launcher_of,
    make_camera,
    make_table,
    require,
    run,
)
from fucina.splat.kernels import contracts, layout, reference
from fucina.splat.kernels.sort import RadixSort

# Halves have 11 bits. Their rounding also moves the edge where alpha is cut off, at 1/255.
_PIXEL_IN_HALVES = Tolerance(absolute=8e-3, relative=2e-3)
_GRADIENT_IN_HALVES = Tolerance(relative=1e-2, of_peak=1e-2)


def _draw_and_differentiate(rig: Rig, gradient: Array) -> None:
    rig.change_step(background=0)
    rig.device.write(rig.canvas.image_gradient, rig.planes(gradient.astype(np.float32)))
    rig.run(*rig.pipeline.forward(), *rig.pipeline.backward())
    require(not rig.state("overflow"), "the pairs fit")


def _expect(rig: Rig, image: Array, gradients: Array) -> None:
    in_halves = "f16" in (rig.launcher.choices["splats"], rig.launcher.choices["forward"])
    tolerance = _PIXEL_IN_HALVES if in_halves else contracts.BLEND_FORWARD["image"].tolerance
    compare("blend_forward.image", rig.picture(rig.canvas.image), image, tolerance)
    tolerance = contracts.PROJECT_BACKWARD["gradients"].tolerance
    tolerance = _GRADIENT_IN_HALVES if in_halves else tolerance
    ours = rig.table(rig.pipeline.gradients)
    for name, rows in layout.TENSORS.items():
        compare(f"the gradient of {name}", ours[:, rows], gradients[:, rows], tolerance)
    require(not rig.device.read(rig.pipeline.sums).view(np.float32).any(), "the sums are cleared")


def _both_ways(
    harness: Harness, table: Array, camera: Camera, antialias: bool = False
) -> tuple[Rig, reference.Picture]:
    """Check the picture and its gradients, and return what a case may want to check further."""
    rig = Rig(harness, table, camera, antialias=antialias)
    truth = reference.Picture(table, camera, antialias)
    gradient = np.random.default_rng(1).normal(size=truth.image.shape).astype(np.float32)
    _draw_and_differentiate(rig, gradient)
    _expect(rig, truth.image, truth.backward(gradient)[0])
    return rig, truth


def random_splats(width: int, height: int, count: int, harness: Harness) -> None:
    camera = make_camera(width, height)
    _, truth = _both_ways(harness, make_table(camera, count), camera)
    require(truth.image.any(), "some splat shows")


def antialiased_splats(harness: Harness) -> None:
    """From needles and specks, which the filter hides, to splats that it leaves alone."""
    camera = make_camera(45, 27)
    table = make_table(camera, 203)
    table[::2, layout.SCALES : layout.QUATS] -= 1.5
    table[::9, layout.SCALES : layout.SCALES + 2] = -12
    _, truth = _both_ways(harness, table, camera, antialias=True)
    plain = reference.Picture(table, camera)
    require(np.abs(truth.image - plain.image).max() > 0.1, "the filter changes the picture")


def hidden_splats(count: int, harness: Harness) -> None:
    camera = make_camera(20, 12)
    table = make_table(camera, count)
    table[0::2, :3] = camera.unproject(
        np.full((count // 2, 2), 6), np.linspace(-2, 0.009, count // 2)
    )
    table[1::2, layout.OPACITY] = -6
    rig, truth = _both_ways(harness, table, camera)
    require(rig.state("pairs") == 0 and not truth.image.any(), "no splat shows")


def one_huge_splat(harness: Harness) -> None:
    camera = make_camera(290, 70)
    table = make_table(camera, 1)
    table[0, :6] = (*camera.unproject([[100, 30]], 2)[0], 1.0, 1.5, 0.7)
    table[0, layout.OPACITY] = 9
    rig, truth = _both_ways(harness, table, camera)
    shapes = rig.launcher.shapes
    tiles = ceil_div(290, shapes.tile_width) * ceil_div(70, shapes.tile_height)
    require(rig.state("pairs") == tiles, "the splat is in every tile once")
    require(truth.image[..., 3].max() == 0.999, "alpha is capped")


def thin_splats(harness: Harness) -> None:
    camera = make_camera(64, 48)
    table = make_table(camera, 30)
    table[:, layout.TENSORS["scales"]] = (2, -9, -9)
    _both_ways(harness, table, camera)


def opaque_splats(harness: Harness) -> None:
    camera = make_camera(24, 24)
    table = make_table(camera, 150)
    table[:, layout.TENSORS["scales"]] += 1.8
    _, truth = _both_ways(harness, table, camera)
    require(np.median(truth.image[..., 3]) > 0.999, "most pixels end")


def faint_light(harness: Harness) -> None:
    """Bright splats show through a transmittance near 1e-4, so their weights are subnormal halves.

    Twelve dark splats each halve it. The last splat would take it under 1e-4, and so adds nothing.
    """
    camera, opacities = make_camera(8, 8), np.array([1 / 2] * 12 + [1 / 8] * 3 + [1 / 2])
    table = np.zeros((len(opacities), layout.PARAMETER_ROWS), np.float32)
    table[:, :3] = camera.unproject(np.full((len(table), 2), 4), np.linspace(2, 3, len(table)))
    table[:, layout.TENSORS["scales"]] = (4, 4.2, 4.4)
    table[:, layout.QUATS] = 1
    table[:, layout.OPACITY] = np.log(opacities / (1 - opacities))
    table[:, layout.SH : layout.SH + 3] = np.where(np.arange(len(table)) < 12, -1, 2e4)[:, None]
    rig, truth = Rig(harness, table, camera), reference.Picture(table, camera)
    _draw_and_differentiate(rig, np.ones((8, 8, 4)))
    _expect(rig, truth.image, truth.backward(np.ones((8, 8, 4)))[0])
    require(1e-4 < 1 - truth.image[..., 3].max() < 2e-4, "the transmittance ends near 1e-4")
    require(truth.image[..., :3].min() > 0.6, "most of the light is from the bright splats")


def crowded_tile(harness: Harness) -> None:
    """The crowd ends the pixels of one corner, so the walk goes on to the splat behind it."""
    camera, count = make_camera(8, 8), 100_000
    table = np.tile(make_table(camera, 1), (count, 1))
    depths = np.random.default_rng(0).permutation(np.linspace(1, 4, count))
    table[:, :3] = camera.unproject(np.full((count, 2), 1.5), depths)
    table[:, layout.TENSORS["scales"]] = -9
    table[:, layout.OPACITY] = -2
    table[:, layout.SH] = depths
    table[0, :6] = (*camera.unproject([[6, 6]], 5)[0], -0.5, -0.6, -0.7)
    rig = Rig(harness, table, camera, pairs=count)
    _draw_and_differentiate(rig, np.ones((8, 8, 4)))
    require(rig.state("pairs") == count, "every splat is in the tile")

    showing = np.union1d(np.argsort(depths)[:2500], [0])  # The rest reach only ended pixels.
    truth, gradients = reference.Picture(table[showing], camera), np.zeros(table.shape)
    gradients[showing], _ = truth.backward(np.ones((8, 8, 4)))
    require(gradients[0, : layout.SH].all(), "the last splat shows")
    _expect(rig, truth.image, gradients)


def compensated_sums(harness: Harness) -> None:
    """Under a splat of even alpha, one row's gradient is so large that floats lose the others'."""
    camera = make_camera(1, 8)
    table = make_table(camera, 1)
    table[0, :6] = (*camera.unproject([[0, 4]], 2)[0], 6, 6, 6)
    table[0, layout.OPACITY] = 20
    rig, gradient = Rig(harness, table, camera), np.full((8, 1, 4), 0.45, np.float32)
    gradient[0] = 2**24
    harness.device.write(rig.canvas.image_gradient, rig.planes(gradient))
    rig.run(*rig.pipeline.forward(), rig.pipeline.backward()[0])
    truth = np.float64(np.float32(0.999)) * gradient[..., :3].sum(axis=(0, 1), dtype=np.float64)
    sums = harness.device.read(rig.pipeline.sums)["colour"][0]
    compare("blend_backward.sums", sums, truth, Tolerance(absolute=1))  # A plain sum is off by 3.


def tile_lists(growth: float, harness: Harness) -> None:
    """They are sorted, and hold the ellipses and no more. `growth` is added to log scales."""
    camera, device = make_camera(150, 140), harness.device
    table = make_table(camera, 300)
    table[100:110, :3] = table[100, :3]  # Equal depths keep the order of the splats.
    table[:, layout.TENSORS["scales"]] += growth
    rig = Rig(harness, table, camera, pairs=100_000)
    project, *rest = rig.pipeline.forward()
    rig.run(project)
    keys = device.read(rig.pipeline.lists.depths.keys[:300])
    rig.run(*rest)
    pairs, shapes = rig.state("pairs"), rig.launcher.shapes
    tiles, splats = (device.read(buffer[:pairs]) for buffer in rig.pipeline.lists.sorted)
    compare("the pairs' order", np.lexsort((splats, keys[splats], tiles)), np.arange(pairs), EXACT)
    starts = np.searchsorted(tiles, np.arange(rig.canvas.tiles + 1))
    harness.expect(rig.pipeline.tile_starts, starts)

    truth, shown = reference.Picture(table, camera), keys != layout.HIDDEN
    compare("depths", keys[shown].view(np.float32), truth.depths[shown], Tolerance(relative=1e-5))
    reached, across = set(), ceil_div(camera.width, shapes.tile_width)
    for splat in np.flatnonzero(truth.depths > 0).tolist():
        rows, columns = np.nonzero(truth.alpha(splat))
        own = rows // shapes.tile_height * across + columns // shapes.tile_width
        reached |= {(tile, splat) for tile in np.unique(own)}
    listed = set(zip(tiles, splats, strict=True))
    require(reached <= listed, "every tile that a splat reaches lists it")
    # An ellipse may pass between pixels.
    require(len(listed) == pairs <= 1.04 * len(reached), "no other tile does, and none twice")


def stable_sort(count: int, bits: int, distinct: int, harness: Harness) -> None:
    random, device, launcher = np.random.default_rng(count), harness.device, launcher_of(harness)
    # The largest key is also what pads a chunk.
    choices = np.append(random.integers(2**bits, size=min(distinct, count + 1) - 1), 2**bits - 1)
    keys = random.choice(choices, count).astype(np.uint32)
    sort = RadixSort(harness, launcher, count + 5000, bits, launcher.shapes.tile_chunk)
    device.write(sort.unsorted.keys[:count], keys)
    device.write(sort.unsorted.values[:count], np.arange(count, dtype=np.int32))
    run(harness, *sort.work(harness.upload(np.array([count], np.int32))))

    order = np.argsort(keys, kind="stable")
    harness.expect(sort.sorted.keys[:count], keys[order])
    harness.expect(sort.sorted.values[:count], order)
    harness.expect_unwritten(sort.sorted.values[count:])
