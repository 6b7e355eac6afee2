"""`fucina splat`: train, score and draw Gaussian splats."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fucina.cli.options import DeviceOption, JsonOption, ThreadsOption, VariantOption
from fucina.cli.output import print_lines
from fucina.progress import log

app = typer.Typer(
    help="Train, score and draw Gaussian splats.", no_args_is_help=True, rich_markup_mode=None
)

SceneArgument = Annotated[
    Path, typer.Argument(help="A folder with transforms*.json, or with a COLMAP model.")
]
SplatsArgument = Annotated[Path, typer.Argument(help="A .ply, or a folder that train wrote.")]
OutputOption = Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result.")]
SplitOption = Annotated[
    str, typer.Option(help="train, val or test. With no split of its own, every 8th view is test.")
]
BackgroundOption = Annotated[str, typer.Option(help="white or black.")]
ResolutionOption = Annotated[
    int | None, typer.Option(help="Shrink images to this long side.", show_default="1920")
]


@app.command("train")
def train_command(
    scene: SceneArgument,
    output: OutputOption,
    steps: Annotated[
        int | None, typer.Option(help="All schedules scale with it.", show_default="30000")
    ] = None,
    max_splats: Annotated[
        int | None,
        typer.Option(help="Growth stops here.", show_default="by the photographs' pixels"),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="For every random choice.", show_default="0")
    ] = None,
    max_resolution: ResolutionOption = None,
    hold_out: Annotated[
        bool, typer.Option("--eval", help="Hold out every 8th view, if the scene has no split.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")] = False,
    overwrite: OverwriteOption = False,
    variants: VariantOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit splats to posed photographs, and write OUTPUT/splats.ply.

    Example: fucina splat train lego -o out
    """
    from fucina.splat import train

    result = train(
        scene,
        output,
        steps=steps,
        max_splats=max_splats,
        seed=seed,
        max_resolution=max_resolution,
        hold_out=hold_out or None,
        resume=resume,
        overwrite=overwrite,
        device=device,
        threads=threads,
        variants=variants or (),
    )
    summary = (
        f"{result.path}: {result.splats:,} splats, {result.steps:,} steps, {result.seconds:.1f} s"
    )
    _report(as_json, asdict(result), summary)


@app.command("eval")
def eval_command(
    splats: SplatsArgument,
    scene: SceneArgument,
    split: SplitOption = "test",
    background: BackgroundOption = "white",
    max_resolution: ResolutionOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as without it.")] = True,
) -> None:
    """Print the mean PSNR and SSIM over a scene's views, as JSON.

    Example: fucina splat eval out/splats.ply lego --split val --background black
    """
    from fucina.device import open_device
    from fucina.splat import load
    from fucina.splat.evaluation import evaluate
    from fucina.splat.scenes import load_scene

    loaded = load_scene(scene, max_resolution, hold_out=True)
    views = loaded.views(split)
    if loaded.held_out:
        log.info("The scene has no split: test is every 8th view, unseen only after train --eval.")
    with open_device(device, threads) as opened:
        scores = evaluate(opened, load(splats), views, background)
    log.info(
        "%s/%s, %d views: PSNR %.2f dB, SSIM %.4f",
        *(split, background, scores.views, scores.psnr, scores.ssim),
    )
    print_lines([json.dumps(asdict(scores) | {"split": split, "background": background})])


@app.command("render")
def render_command(
    splats: SplatsArgument,
    scene: SceneArgument,
    output: OutputOption,
    split: SplitOption = "test",
    background: BackgroundOption = "white",
    max_resolution: ResolutionOption = None,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
) -> None:
    """Draw splats from a scene's cameras, as PNG files.

    Example: fucina splat render out/splats.ply lego -o out/test
    """
    from fucina.device import open_device
    from fucina.splat import load
    from fucina.splat.evaluation import write_renders
    from fucina.splat.scenes import load_scene

    views = load_scene(scene, max_resolution, hold_out=True).views(split)
    with open_device(device, threads) as opened:
        paths = write_renders(opened, load(splats), views, output, background, overwrite)
    print_lines(map(str, paths))


@app.command("demo")
def demo_command(
    output: OutputOption = Path("fucina-demo"),
    steps: Annotated[int, typer.Option(help="How long to train.")] = 1200,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Ray-trace a small scene, train on it, and save a picture of truth beside result.

    Example: fucina splat demo
    """
    from fucina.splat.demo import run_demo

    picture, scores = run_demo(output, steps, overwrite, device, threads)
    _report(
        as_json,
        asdict(scores) | {"picture": picture},
        f"{picture}: truth on the left, splats on the right; {scores.psnr:.1f} dB on unseen views",
    )


def _report(as_json: bool, fields: dict[str, object], summary: str) -> None:
    print_lines([json.dumps(fields, default=str) if as_json else summary])
