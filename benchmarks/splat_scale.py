"""How a step's time grows with splats and pixels, up to 5 million splats and pictures in 4K.

    python benchmarks/splat_scale.py SCENE out/splats.ply --device cuda

Each trained splat is cut into smaller ones, which together cover about as many pixels. Those are
trained on eight of the scene's views, resized. The timed steps hold one refinement, as in a run.
"""

import argparse
import json
import time
from dataclasses import replace

import numpy as np

from fucina.device import open_device
from fucina.splat import load
from fucina.splat.evaluation import evaluate
from fucina.splat.evidence.situation import late_snapshot
from fucina.splat.renderer import Renderer
from fucina.splat.scenes import load_scene, spread
from fucina.splat.training.trainer import Trainer

WARMING_STEPS = 8


def cut(splats, count):
    random, children = np.random.default_rng(0), count / len(splats)
    many = splats.select(np.arange(count) * len(splats) // count)
    inside = random.standard_normal((count, 3), np.float32) * np.exp(many.scales)
    quats = many.quats / np.linalg.norm(many.quats, axis=1, keepdims=True)
    twice = 2 * np.cross(quats[:, 1:], inside)
    turned = inside + quats[:, :1] * twice + np.cross(quats[:, 1:], twice)
    means = many.means + max(1 - 1 / children, 0) ** 0.5 * turned
    return replace(many, means=means, scales=many.scales - np.log(children) / 2)


def at_width(view, width):
    height = round(view.camera.height * width / view.camera.width)
    return view.resized(width, height)


def measure(device, splats, views, width, steps):
    resized, free = [at_width(view, width) for view in views], device.free_bytes()
    camera = resized[0].camera
    trainer = Trainer(device, resized, late_snapshot(splats, views))
    trainer.fetch_targets(trainer.step + steps)
    trainer.advance(WARMING_STEPS)
    began = time.perf_counter()
    trainer.advance(steps)
    device.synchronize()
    figures = {"splats": len(splats), "size": f"{camera.width}x{camera.height}"}
    figures |= {"step_ms": 1e3 * (time.perf_counter() - began) / steps}
    figures |= {"gigabytes": (free - device.free_bytes()) / 1e9}
    trained = trainer.model.splats()
    renderer = Renderer(device, trained, camera.width, camera.height)
    renderer.render(camera)
    scores = [evaluate(device, each, views[:2], "white").psnr for each in (splats, trained)]
    return figures | {"render_ms": 1e3 * renderer.forward.time(5), "psnr_before_and_after": scores}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scene")
    parser.add_argument("splats")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--counts", type=int, nargs="+", default=[312_500, 1_250_000, 5_000_000])
    parser.add_argument("--widths", type=int, nargs="+", default=[960, 3840])
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    views, trained = spread(load_scene(options.scene).views("train"), 8), load(options.splats)
    with open_device(options.device) as device:
        print(json.dumps({"device": device.name}), flush=True)
        for count in options.counts:
            splats = cut(trained, count)
            for width in options.widths:
                print(json.dumps(measure(device, splats, views, width, options.steps)), flush=True)


if __name__ == "__main__":
    main()
