"""`fucina splat eval`: score splats against a scene's photographs."""

from dataclasses import asdict
from typing import Annotated

import typer

from fucina.cli.options import DeviceOption, ThreadsOption
from fucina.cli.output import print_json
from fucina.cli.splat.options import (
    AntialiasOption,
    BackgroundOption,
    ResolutionOption,
    SceneArgument,
    SplatsArgument,
    SplitOption,
)
from fucina.progress import log


def eval_command(
    splats: SplatsArgument,
    scene: SceneArgument,
    split: SplitOption = "test",
    background: BackgroundOption = "white",
    max_resolution: ResolutionOption = None,
    antialias: AntialiasOption = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, as it does in any case.")
    ] = False,
) -> None:
    """Print the mean PSNR and SSIM over a scene's views, as JSON.

    \b
    Example:
      fucina splat eval fucina-demo/splats.ply fucina-demo/demo-scene
    """
    from fucina.device import open_device
    from fucina.splat.evaluation import evaluate
    from fucina.splat.formats import load_for_scene
    from fucina.splat.scenes import load_scene

    read = load_for_scene(splats, antialias)
    loaded = load_scene(scene, max_resolution, hold_out=True)
    views = loaded.views(split)
    if loaded.held_out:
        log.info("The scene has no split: test is every 8th view, unseen only after train --eval.")
    with open_device(device, threads) as opened:
        scores = evaluate(opened, read, views, background)
    log.info(
        "%s/%s, %d views: PSNR %.2f dB, SSIM %.4f",
        *(split, background, scores.views, scores.psnr, scores.ssim),
    )
    print_json(asdict(scores) | {"split": split, "background": background})
