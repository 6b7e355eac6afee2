"""The peer of splat_training.py: gsplat with its default strategy, in a plain PyTorch loop.

    python benchmarks/splat_gsplat.py SCENE --splats out/splats.ply

It trains on white from the scene's points, or from 100,000 random grey ones, with the rates of its
own example trainer, fused Adam and a compiled loss. Its splats are scored by the code that scores
ours, which gives the PSNR of its own renders to within 0.01 dB.
gsplat 1.5.3 never resets opacities, since its condition for that is always false; it runs as it is.

On an H100, gsplat's first use builds its extension for two minutes, and a build that is cut off
starts again. Training takes three more. Each figure is printed as soon as it is known.
"""

import argparse
import faulthandler
import importlib
import json
import os
import sys
import time
from contextlib import contextmanager

import numpy as np
import torch
from gsplat import DefaultStrategy, rasterization
from torch.nn.functional import conv2d

from fucina.device import open_device
from fucina.device.host import usable_cores
from fucina.splat import Splats, load
from fucina.splat.evaluation import evaluate, over_background, premultiply
from fucina.splat.scenes import load_scene, spread
from fucina.splat.scenes.images import read_views
from fucina.splat.splats import SH_0
from fucina.splat.training.recipe import FULL_RUN

GPU = "cuda"
STEPS_BETWEEN_NOTES = 1000


def run(device, scene, steps, our_splats=None, eager=False):
    """Yield the figures of its rasteriser on the splats that we trained, and of its training."""
    os.environ.setdefault("MAX_JOBS", str(usable_cores()))
    with phase("building or loading its extension", usual_seconds=180):
        if importlib.import_module("gsplat.cuda._backend")._C is None:
            sys.exit("gsplat found no CUDA toolkit to build its extension with.")
    if our_splats is not None:
        with phase("timing its rasteriser", usual_seconds=30):
            figures = time_rasteriser(our_splats, scene.views("test"))
        yield figures
    if steps:
        splats, seconds = train(scene, steps, eager)
        scores = evaluate(device, splats, scene.views("test"), "white")
        figures = {"steps": steps, "loss": "eager" if eager else "compiled", "seconds": seconds}
        quality = {"psnr": scores.psnr, "ssim": scores.ssim}
        yield figures | {"splats": len(splats), "test/white": quality}


def note(text):
    print(f"gsplat: {text}", file=sys.stderr, flush=True)


@contextmanager
def phase(name, usual_seconds):
    """Say what is going on. A phase that takes longer than usual shows where it is."""
    note(f"{name} ...")
    start = time.perf_counter()
    faulthandler.dump_traceback_later(usual_seconds, repeat=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
    note(f"{name} took {time.perf_counter() - start:.1f} s")


def tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.float32, device=GPU)


def camera_arguments(camera):
    intrinsics = [[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]]
    return tensor([camera.world_to_camera]), tensor([intrinsics]), camera.width, camera.height


def render(raw, sh, camera, degree=3):
    shapes = raw["means"], raw["quats"], raw["scales"].exp(), raw["opacities"].sigmoid()
    return rasterization(*shapes, sh, *camera, sh_degree=degree, packed=False)


def clock():
    torch.cuda.synchronize()
    return time.perf_counter()


def time_rasteriser(splats, views, repeats=10):
    raw = {name: tensor(values).requires_grad_() for name, values in splats.arrays().items()}
    cameras = [camera_arguments(view.camera) for view in spread(views, 8)]
    for round_ in range(repeats + 1):
        if round_ == 1:
            start = clock()
        for camera in cameras:
            colours, alphas, _ = render(raw, raw["sh"], camera)
            torch.autograd.grad(colours.sum() + alphas.sum(), list(raw.values()))
    return {"forward_and_backward_ms": 1e3 * (clock() - start) / (repeats * len(cameras))}


def loss_of(image, target, across, down):
    x, y = image.permute(0, 3, 1, 2), target.permute(0, 3, 1, 2)
    maps = torch.cat([x, y, x * x + y * y, x * y], dim=1)
    maps = conv2d(maps, across, padding=(0, 5), groups=12)
    mean_x, mean_y, squares, product = conv2d(maps, down, padding=(5, 0), groups=12).chunk(4, 1)
    both, each = mean_x * mean_y, mean_x**2 + mean_y**2
    ssim = (
        (2 * both + 1e-4) * (2 * (product - both) + 9e-4) / (each + 1e-4) / (squares - each + 9e-4)
    )
    return 0.8 * (x - y).abs().mean() + 0.2 * (1 - ssim.mean())


def initial_parameters(points, radius):
    means, colours = tensor(points.positions), tensor(points.colours)
    if not len(means):
        # A wider cube of random colours leaves splats before the cameras, and costs Lego 5 dB.
        means = radius / 4 * (2 * torch.rand(100_000, 3, device=GPU) - 1)
        colours = torch.full_like(means, 0.5)
    nearest = [
        torch.cdist(part, means).topk(4, largest=False)[0][:, 1:] for part in means.split(2000)
    ]
    spacing = torch.cat(nearest).square().mean(dim=1, keepdim=True).sqrt().clamp(min=1e-7)
    values = {
        "means": means,
        "scales": spacing.log().repeat(1, 3),
        "quats": torch.rand(len(means), 4, device=GPU),
        "opacities": torch.full((len(means),), 0.1, device=GPU).logit(),
        "sh0": (colours[:, None] - 0.5) / SH_0,
        "shN": torch.zeros(len(means), 15, 3, device=GPU),
    }
    return torch.nn.ParameterDict(values)


def prepare_loss(targets, eager):
    """Return the loss of an image against a target, compiled for every size before the clock."""
    taps = tensor(np.exp(-(np.arange(-5, 6) ** 2) / 4.5))
    across = (taps / taps.sum()).repeat(12, 1, 1, 1)
    down = across.mT.contiguous()
    # Its few kernels need no pool of workers, each of which would import torch.
    function = loss_of if eager else torch.compile(loss_of, options={"compile_threads": 1})

    def loss(image, target):
        return function(image, target[None] / 255, across, down)

    for target in {target.shape: target for target in targets}.values():
        loss(torch.zeros(1, *target.shape, device=GPU, requires_grad=True), target).backward()
    return loss


def train(scene, steps, eager):
    torch.manual_seed(0)
    views = scene.views("train")
    eyes = np.array([view.camera.eye for view in views])
    radius = 1.1 * float(np.linalg.norm(eyes - eyes.mean(axis=0), axis=1).max())
    raw = initial_parameters(scene.points, radius)
    rates = {"means": 1.6e-4 * radius, "scales": 5e-3, "quats": 1e-3, "opacities": 5e-2}
    rates |= {"sh0": 2.5e-3, "shN": 2.5e-3 / 20}
    optimisers = {
        name: torch.optim.Adam([raw[name]], rate, eps=1e-15, fused=True)
        for name, rate in rates.items()
    }
    decay = torch.optim.lr_scheduler.ExponentialLR(optimisers["means"], 0.01 ** (1 / steps))
    strategy = DefaultStrategy()
    strategy.check_sanity(raw, optimisers)
    state = strategy.initialize_state(scene_scale=radius)

    cameras = [camera_arguments(view.camera) for view in views]
    photographs = read_views(views)
    targets = [torch.tensor(over_background(premultiply(p), 1.0), device=GPU) for p in photographs]
    with phase("preparing the loss", usual_seconds=60):
        loss = prepare_loss(targets, eager)

    start = clock()
    for step, view in enumerate(np.random.default_rng(0).integers(len(views), size=steps)):
        sh = torch.cat([raw["sh0"], raw["shN"]], dim=1)
        colours, alphas, info = render(raw, sh, cameras[view], min(step // 1000, 3))
        strategy.step_pre_backward(raw, optimisers, state, step, info)
        loss(colours + 1 - alphas, targets[view]).backward()
        for optimiser in optimisers.values():
            optimiser.step()
            optimiser.zero_grad()
        decay.step()
        strategy.step_post_backward(raw, optimisers, state, step, info, packed=False)
        if (step + 1) % STEPS_BETWEEN_NOTES == 0:
            note(f"step {step + 1:,}, {len(raw['means']):,} splats, {clock() - start:.1f} s")
    seconds = clock() - start
    arrays = {name: values.detach().cpu().numpy() for name, values in raw.items()}
    sh = np.concatenate([arrays.pop("sh0"), arrays.pop("shN")], axis=1)
    return Splats(**arrays, sh=sh), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scene")
    parser.add_argument("--splats", help="a .ply to time its rasteriser on")
    parser.add_argument("--steps", type=int, default=FULL_RUN, help="0 leaves training out")
    parser.add_argument("--max-resolution", type=int)
    parser.add_argument("--eager", action="store_true", help="do without torch.compile")
    options = parser.parse_args()

    scene = load_scene(options.scene, options.max_resolution, hold_out=True)
    splats = load(options.splats) if options.splats else None
    with open_device(GPU) as device:
        for figures in run(device, scene, options.steps, splats, options.eager):
            print(json.dumps({"gsplat": figures}), flush=True)


if __name__ == "__main__":
    main()
