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
    steps: Annotated[int, typer.Option(metavar="N", help="How long to train.")] = 1200,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train on a small generated scene, with nothing to download.

    It ray-traces the scene, trains on it, and saves a picture of truth beside result.

    \b
    Example:
      fucina splat demo
    """
    from fucina.splat.demo import run_demo

    picture, scores = run_demo(output, steps, overwrite, device, threads)
    quality = f"{scores.psnr:.1f} dB on unseen views"
    summary = f"{picture}: truth on the left, splats on the right; {quality}"
    print_result(as_json, asdict(scores) | {"picture": picture}, [summary])
