"""`fucina splat train`: fit splats to photographs."""

from dataclasses import asdict
from typing import Annotated

import typer

from fucina.cli.options import DeviceOption, JsonOption, ThreadsOption, VariantOption
from fucina.cli.output import print_result
from fucina.cli.splat.options import OutputOption, OverwriteOption, ResolutionOption, SceneArgument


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
    print_result(as_json, asdict(result), summary)
