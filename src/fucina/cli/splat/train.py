"""`fucina splat train`: fit splats to photographs."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fucina.cli.options import DeviceOption, JsonOption, ThreadsOption, VariantOption
from fucina.cli.output import print_result
from fucina.cli.splat.options import (
    MaxSplatsOption,
    OutputOption,
    OverwriteOption,
    PortOption,
    ResolutionOption,
    UprightOption,
)


def train_command(
    scene: Annotated[
        Path,
        typer.Argument(
            metavar="SCENE", help="A posed scene, a folder of photographs, a .zip or a video."
        ),
    ],
    output: OutputOption,
    steps: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="How long to train. All schedules scale with it.",
            show_default="30000",
        ),
    ] = None,
    max_splats: MaxSplatsOption = None,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", help="The seed of every random choice.", show_default="0"),
    ] = None,
    max_resolution: ResolutionOption = None,
    hold_out: Annotated[
        bool, typer.Option("--eval", help="Hold out every 8th view, if the scene has no split.")
    ] = False,
    exposure: Annotated[
        bool, typer.Option("--exposure", help="Fit each photograph's exposure and white balance.")
    ] = False,
    antialias: Annotated[
        bool, typer.Option("--antialias", help="Train with Mip-Splatting's 2D filter.")
    ] = False,
    image_cache: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most memory for decoded photographs.",
            show_default="4GiB, or a quarter of what is free",
        ),
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="How many frames to take from a video.", show_default="120 to 300"
        ),
    ] = None,
    export: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FORMAT", help="Also write compressed.ply, splat, spz or sog. May be repeated."
        ),
    ] = None,
    upright: UprightOption = False,
    view: Annotated[bool, typer.Option("--view", help="Watch in a browser.")] = False,
    port: PortOption = 8080,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")] = False,
    overwrite: OverwriteOption = False,
    variants: VariantOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit splats to photographs, and write DIR/splats.ply.

    \b
    Example:
      fucina splat train fucina-demo/demo-scene -o out --steps 2000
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
        exposure=exposure or None,
        antialias=antialias or None,
        image_cache=image_cache,
        frames=frames,
        export=export or (),
        upright=upright,
        view=view,
        port=port,
        resume=resume,
        overwrite=overwrite,
        device=device,
        threads=threads,
        variants=variants or (),
    )
    summary = (
        f"{result.path}: {result.splats:,} splats, {result.steps:,} steps, {result.seconds:.1f} s"
    )
    print_result(as_json, asdict(result), [summary, *map(str, result.exports)])
