"""The peer of splat_training.py: gsplat with its default strategy, in a plain PyTorch loop.

It trains on white from the scene's points, or from 100,000 random ones, with the rates of its own
example trainer, fused Adam and a compiled loss. Its splats are scored by the code that scores ours.
"""

import time

import numpy as np
import torch
from gsplat import DefaultStrategy, rasterization
from torch.nn.functional import conv2d

from fucina.splat import Splats
from fucina.splat.evaluation import evaluate, over_background, premultiply
from fucina.splat.splats import SH_0
from fucina.splat.training.targets import read_views

GPU = "cuda"


def run(device, scene, steps, our_splats):
    """Return the figures of its training, and of its rasteriser on the splats that we trained."""
    figures = time_rasteriser(our_splats, scene.views("test"))  # Also builds its extension.
    splats, seconds = train(scene, steps)
    scores = evaluate(device, splats, scene.views("test"), "white")
    quality = {"psnr": scores.psnr, "ssim": scores.ssim}
    return figures | {"seconds": seconds, "splats": len(splats), "test/white": quality}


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
    cameras = [camera_arguments(view.camera) for view in views[:: -(-len(views) // 8)]]
    for round_ in range(repeats + 1):
        if round_ == 1:
            start = clock()
        for camera in cameras:
            colours, alphas, _ = render(raw, raw["sh"], camera)
            torch.autograd.grad(colours.sum() + alphas.sum(), list(raw.values()))
    return {"forward_and_backward_ms": 1e3 * (clock() - start) / (repeats * len(cameras))}


def loss_of(image, target, window):
    x, y = image.permute(0, 3, 1, 2), target.permute(0, 3, 1, 2)
    maps = torch.cat([x, y, x * x + y * y, x * y], dim=1)
    maps = conv2d(maps, window, padding=(0, 5), groups=12)
    mean_x, mean_y, squares, product = conv2d(maps, window.mT, padding=(5, 0), groups=12).chunk(
        4, 1
    )
    both, each = mean_x * mean_y, mean_x**2 + mean_y**2
    ssim = (
        (2 * both + 1e-4) * (2 * (product - both) + 9e-4) / (each + 1e-4) / (squares - each + 9e-4)
    )
    return 0.8 * (x - y).abs().mean() + 0.2 * (1 - ssim.mean())


def initial_parameters(points, radius):
    means, colours = tensor(points.positions), tensor(points.colours)
    if not len(means):
        means = radius / 3 * (2 * torch.rand(100_000, 3, device=GPU) - 1)
        colours = torch.rand_like(means)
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


def train(scene, steps):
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
    state = strategy.initialize_state(scene_scale=radius)

    cameras = [camera_arguments(view.camera) for view in views]
    photographs = read_views(views, [view.camera for view in views])
    targets = [torch.tensor(over_background(premultiply(p), 1.0), device=GPU) for p in photographs]
    taps = tensor(np.exp(-(np.arange(-5, 6) ** 2) / 4.5))
    window, loss = (taps / taps.sum()).repeat(12, 1, 1, 1), torch.compile(loss_of)
    blank = tensor(np.zeros((1, *targets[0].shape)))
    loss(blank.clone().requires_grad_(), blank, window).backward()  # Compiles it, off the clock.

    start = clock()
    for step, view in enumerate(np.random.default_rng(0).integers(len(views), size=steps)):
        sh = torch.cat([raw["sh0"], raw["shN"]], dim=1)
        colours, alphas, info = render(raw, sh, cameras[view], min(step // 1000, 3))
        strategy.step_pre_backward(raw, optimisers, state, step, info)
        loss(colours + 1 - alphas, targets[view][None] / 255, window).backward()
        for optimiser in optimisers.values():
            optimiser.step()
            optimiser.zero_grad()
        decay.step()
        strategy.step_post_backward(raw, optimisers, state, step, info, packed=False)
    seconds = clock() - start
    arrays = {name: values.detach().cpu().numpy() for name, values in raw.items()}
    sh = np.concatenate([arrays.pop("sh0"), arrays.pop("shN")], axis=1)
    return Splats(**arrays, sh=sh), seconds
