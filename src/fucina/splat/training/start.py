"""The splats that a run starts from: the scene's points, or random ones where it has none."""

from collections.abc import Sequence

import numpy as np

from fucina.device.buffer import Array, ceil_div
from fucina.progress import log
from fucina.splat.camera import Camera
from fucina.splat.morton import morton_order
from fucina.splat.scenes import Points, View
from fucina.splat.scenes.images import read_views
from fucina.splat.splats import SH_0, Splats, unit_vectors
from fucina.splat.training.recipe import Recipe, Settings

_LEAST_POINTS = 16
_SAMPLED_VIEWS = 48
_SAMPLED_SIDE = 200
_CANDIDATES_PER_SPLAT = 10
_CELLS_A_SIDE = 1024
_NEIGHBOURS = 12  # On each side, in Morton order.


def initial_splats(
    views: Sequence[View], points: Points, settings: Settings, recipe: Recipe
) -> Splats:
    """Return small round splats, in an order that keeps neighbours together."""
    random = np.random.default_rng([settings.seed, 1])
    usable = np.flatnonzero((np.abs(points.positions) < 1e18).all(axis=1))
    if len(usable) < _LEAST_POINTS:
        pixels = max(view.camera.width * view.camera.height for view in views)
        points = _random_points(views, min(recipe.random_splats, pixels // 8 + 1), random)
        usable = np.arange(len(points.positions))
    kept = random.permutation(usable)[: recipe.budget(settings, [view.camera for view in views])]
    # Each axis is cut by rank, so that far outliers do not crowd the rest into one cell.
    ranks = points.positions[kept].argsort(axis=0).argsort(axis=0)
    kept = kept[morton_order(ranks * _CELLS_A_SIDE // len(kept))]
    means = points.positions[kept]
    size = _box_side(means)
    spacing = np.clip(_spacing(means), 1e-4 * size, 0.1 * size)
    return Splats(
        means,
        np.log(spacing / 2)[:, None].repeat(3, axis=1),
        np.tile([1.0, 0, 0, 0], (len(kept), 1)),
        np.full(len(kept), np.log(recipe.start_opacity / (1 - recipe.start_opacity))),
        (np.nan_to_num(points.colours[kept, None]).clip(0, 1) - 0.5) / SH_0,
    )


def scene_size(means: Array, cameras: Sequence[Camera]) -> float:
    """Return the length that the means' rate is relative to. A far background does not set it."""
    return min(_box_side(means), 2 * _subject_distance(cameras))


def warn_of_awkward_units(cameras: Sequence[Camera]) -> None:
    """The near plane is absolute, and splats are float32 in the scene's own coordinates."""
    distance = _subject_distance(cameras)
    offset = max(float(np.abs(camera.eye).max()) for camera in cameras)
    if distance < 0.1:
        log.warning(
            "The cameras are %.2g units from their subject, and nothing nearer than 0.01 is drawn. "
            "Scale the poses and points up.",
            distance,
        )
    if offset > 1000 * distance:
        log.warning(
            "The cameras are %.2g units from the origin, too far for float32 to hold the scene's "
            "detail. Move the poses and points to the origin.",
            offset,
        )


def _box_side(means: Array) -> float:
    """Return the middle side of the box that holds all but the outer tenths of the centres."""
    low, high = np.percentile(means, (10, 90), axis=0)
    return float(np.median(high - low)) or 1.0


def _random_points(views: Sequence[View], count: int, random: np.random.Generator) -> Points:
    """Scatter points along the rays of pixels that show something, in those pixels' colours."""
    sampled = random.permutation(len(views))[:_SAMPLED_VIEWS]
    views = [views[index].within(_SAMPLED_SIDE) for index in sampled]
    cameras, pictures = [view.camera for view in views], list(read_views(views))
    distance = _subject_distance(cameras)
    each = ceil_div(count * _CANDIDATES_PER_SPLAT, len(views))
    has_silhouettes = any((picture[..., 3] == 0).any() for picture in pictures)
    rays = [
        _along_rays(camera, picture, each, distance, has_silhouettes, random)
        for camera, picture in zip(cameras, pictures, strict=True)
    ]
    positions, colours = (np.concatenate(parts) for parts in zip(*rays, strict=True))
    kept = np.arange(len(positions))
    if has_silhouettes:
        inside = _within_silhouettes(positions, cameras, pictures)
        kept = inside if len(inside) >= _LEAST_POINTS else kept
    kept = random.permutation(kept)[:count]
    return Points(positions[kept], colours[kept])


def _subject_distance(cameras: Sequence[Camera]) -> float:
    """Return how far ahead the cameras' axes meet; if they do not, a few times their spread."""
    eyes = np.array([camera.eye for camera in cameras])
    axes = unit_vectors(np.array([camera.world_to_camera[2, :3] for camera in cameras]))
    across = np.eye(3) - axes[:, :, None] * axes[:, None, :]
    spread = float(np.linalg.norm(eyes.std(axis=0)))
    if np.linalg.eigvalsh(across.mean(axis=0))[0] > 1e-3:
        focus = np.linalg.solve(across.sum(axis=0), np.einsum("nij,nj->i", across, eyes))
        if (ahead := float(np.median(((focus - eyes) * axes).sum(axis=1)))) > 0.1 * spread:
            return ahead
    return 4 * spread or 1.0


def _along_rays(
    camera: Camera,
    picture: Array,
    count: int,
    distance: float,
    is_object: bool,
    random: np.random.Generator,
) -> tuple[Array, Array]:
    """Return the positions and colours of random points, about `distance` from one camera."""
    shown = np.flatnonzero(picture[..., 3])
    pixels = random.choice(shown if len(shown) else picture[..., 3].size, count)
    rows, columns = np.divmod(pixels, camera.width)
    places = np.column_stack([columns + random.random(count), rows + random.random(count)])
    if is_object:
        depths = distance * random.uniform(0.4, 1.8, count)
    else:  # The background may be at any distance, so spread them evenly in disparity.
        depths = distance / random.uniform(0.03, 1.6, count)
    return camera.unproject(places, depths), picture[rows, columns, :3] / 255


def _within_silhouettes(
    positions: Array, cameras: Sequence[Camera], pictures: Sequence[Array]
) -> Array:
    """Return the points that no view sees through, leaving out those that few views frame."""
    kept, framings = np.arange(len(positions)), np.zeros(len(positions))
    for camera, picture in zip(cameras, pictures, strict=True):
        pixels, framed = camera.project(positions[kept])
        columns, rows = np.where(framed[:, None], pixels, 0).astype(int).T
        framings[kept] += framed
        kept = kept[~framed | (picture[rows, columns, 3] > 0)]
    central: Array = kept[framings[kept] >= 0.6 * framings[kept].max(initial=0)]
    return central


def _spacing(positions: Array) -> Array:
    """Estimate the distance to each point's three nearest, from its neighbours in Morton order."""
    distances = np.full((2 * _NEIGHBOURS, len(positions)), np.inf, np.float32)
    for shift in range(1, _NEIGHBOURS + 1):
        gaps = np.linalg.norm(positions[shift:] - positions[:-shift], axis=1)
        distances[2 * shift - 2, shift:] = distances[2 * shift - 1, :-shift] = gaps
    nearest: Array = np.partition(distances, 2, axis=0)[:3].mean(axis=0)
    return nearest
