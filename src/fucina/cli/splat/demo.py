"""`fucina splat demo`: train on a generated scene."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fucina.cli.options import DeviceOption, JsonOption, ThreadsOption
from fucina.cli.output import print_result
from fucina.cli.splat.options import OutputOption, OverwriteOption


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
    print_result(
        as_json,
        asdict(scores) | {"picture": picture},
        f"{picture}: truth on the left, splats on the right; {scores.psnr:.1f} dB on unseen views",
    )
