"""Train a scene, and report time, quality, memory and a profile; beside gsplat if it is installed.

    python benchmarks/splat_training.py SCENE --device cuda --seeds 0 1 2

The clock runs from the first step to the last, with refinement and the reading of photographs.
It stops while splats are copied out to be scored. Kernels are compiled before it starts.
"""

import argparse
import importlib.util
import json
import statistics
import time
from collections import Counter
from dataclasses import replace

import numpy as np

from fucina.device import open_device
from fucina.device.cpu import CCompiler, CpuDevice
from fucina.splat.evaluation import evaluate
from fucina.splat.renderer import Renderer
from fucina.splat.scenes import largest_sides, load_scene, spread
from fucina.splat.training.recipe import Settings
from fucina.splat.training.trainer import Snapshot, Trainer

LOOKS = (0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
"""Shares of a run at which it is scored. A milestone's time is that of the first look past it."""


def train(device, scene, settings, milestones):
    """Return the run's figures, its last state, and its splats."""
    views, test = scene.views("train"), scene.views("test")
    free = least_free = device.free_bytes()
    start = time.perf_counter()
    trainer = Trainer(device, views, Snapshot.at_start(views, scene.points, settings))
    figures = {"seed": settings.seed, "setup_seconds": time.perf_counter() - start}
    seconds, waiting = 0.0, list(milestones)
    for share in LOOKS:
        start = time.perf_counter()
        trainer.advance(round(share * settings.steps) - trainer.step)
        device.synchronize()
        seconds += time.perf_counter() - start
        least_free = min(least_free, device.free_bytes())
        if waiting:
            psnr = evaluate(device, trainer.model.splats(), test, "white").psnr
            while waiting and psnr >= waiting[0]:
                figures[f"seconds_to_{waiting.pop(0)}_db"] = seconds
    splats = trainer.model.splats()
    figures |= {"seconds": seconds, "splats": len(splats)}
    if device.backend != "cpu":
        figures["gpu_bytes_without_context"] = free - least_free
    for split, background in (("test", "white"), ("val", "white"), ("val", "black")):
        if split in scene.splits:
            scores = evaluate(device, splats, scene.views(split), background)
            figures[f"{split}/{background}"] = {"psnr": scores.psnr, "ssim": scores.ssim}
    return figures, trainer.snapshot(), splats


def profile_step(device, scene, snapshot, views=8):
    """Return the milliseconds of a late step, and of its kernels: means over some views."""
    late = replace(snapshot, step=max(snapshot.step - views, 0))
    trainer = Trainer(device, scene.views("train"), late)
    whole, kernels = [], Counter()
    while not trainer.finished:
        trainer.advance(1)
        whole.append(trainer.program.time())
        for launch, seconds in zip(
            trainer.program.launches, trainer.program.time_launches(), strict=True
        ):
            kernels[launch.kernel.name] += seconds
    per_view = {name: round(1e3 * seconds / len(whole), 4) for name, seconds in kernels.items()}
    return {"step_ms": 1e3 * statistics.mean(whole), "kernels_ms": per_view}


def time_rasteriser(device, splats, views):
    """Return the mean milliseconds of a render, and of a render with all of its gradients."""
    renderer = Renderer(device, splats, *largest_sides(views))
    random, times = np.random.default_rng(0), []
    repeats = 1 if device.backend == "cpu" else 10
    for view in spread(views, 8):
        renderer.differentiate(random.standard_normal(renderer.render(view.camera).shape))
        times.append((renderer.forward.time(repeats), renderer.backward.time(repeats)))
    forward, backward = 1e3 * np.mean(times, axis=0)
    return {"forward_ms": forward, "forward_and_backward_ms": forward + backward}


def report(name, figures):
    print(json.dumps({name: figures}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scene")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=Settings().steps)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--max-resolution", type=int)
    parser.add_argument(
        "--milestones", type=int, nargs="*", default=[33, 35], help="dB on test/white"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave gsplat out")
    options = parser.parse_args()

    scene = load_scene(options.scene, options.max_resolution, hold_out=True)
    with open_device(options.device) as device:
        report("device", device.name)
        runs = []
        for seed in options.seeds:
            milestones = sorted(options.milestones) if seed == options.seeds[0] else ()
            figures, snapshot, splats = train(
                device, scene, Settings(options.steps, seed=seed), milestones
            )
            report("run", figures)
            runs.append((figures["seconds"], figures["test/white"]["psnr"]))
        report("median", dict(zip(("seconds", "test/white"), np.median(runs, axis=0), strict=True)))
        report("rasteriser", time_rasteriser(device, splats, scene.views("test")))
        report("profile", profile_step(device, scene, snapshot))
        if device.backend == "cpu":
            flags = ("-DSIMD_SCALAR", "-march=native", "-fno-tree-vectorize")
            with CpuDevice(1, CCompiler(portable=True, flags=flags)) as scalar:
                report("profile, scalar on one thread", profile_step(scalar, scene, snapshot))
        if options.no_peer:
            return
        if device.backend == "cuda" and importlib.util.find_spec("gsplat"):
            import splat_gsplat

            for figures in splat_gsplat.run(device, scene, options.steps, splats):
                report("gsplat", figures)
        else:
            report("gsplat", "not run: it needs CUDA, and `pip install gsplat`")


if __name__ == "__main__":
    main()
