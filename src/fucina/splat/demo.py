"""The whole job on a scene that needs no download: trace it, train, score and compare."""

from pathlib import Path

import numpy as np

from fucina.device import open_device
from fucina.splat.evaluation import Scores, evaluate, over_background, premultiply, render_views
from fucina.splat.formats import load, require_free
from fucina.splat.scenes import load_scene
from fucina.splat.scenes.images import read_pixels, write_png
from fucina.splat.tracer import write_scene
from fucina.splat.training.recipe import Settings
from fucina.splat.training.results import check_output
from fucina.splat.training.run import train


def run_demo(
    folder: Path, steps: int, overwrite: bool, device: str, threads: int | None
) -> tuple[Path, Scores]:
    """Return the picture of truth beside result, and the scores on unseen views."""
    steps = Settings(steps).steps  # Refuses a bad count before the scene is traced.
    scene, picture = folder / "demo-scene", folder / "demo.png"
    check_output(folder, resume=False, overwrite=overwrite)
    require_free(picture, overwrite)
    with open_device(device, threads) as opened:
        write_scene(scene)
        train(scene, folder, steps=steps, overwrite=True, device=opened.backend, threads=threads)
        splats, views = load(folder), load_scene(scene).views("test")
        shown = views[len(views) // 3]
        truth = premultiply(read_pixels(shown))
        (ours,) = render_views(opened, splats, [shown])
        write_png(picture, over_background(np.hstack([truth, ours]), 1.0))
        return picture, evaluate(opened, splats, views, "white")
