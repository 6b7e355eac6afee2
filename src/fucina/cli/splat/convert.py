"""`fucina splat convert`: write splats in another format."""

from pathlib import Path
from typing import Annotated

import typer

from fucina.cli.options import JsonOption
from fucina.cli.output import print_result
from fucina.cli.splat.options import OverwriteOption, SplatsArgument, UpOption, UprightOption
from fucina.progress import log
from fucina.sizes import format_bytes


def convert_command(
    splats: SplatsArgument,
    output: Annotated[
        Path,
        typer.Argument(
            metavar="OUTPUT", help="Ends in .ply, .compressed.ply, .splat, .spz or .sog."
        ),
    ],
    upright: UprightOption = False,
    up: UpOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write splats in the format that OUTPUT's name ends in.

    \b
    Example:
      fucina splat convert fucina-demo/splats.ply scene.sog --upright
    """
    from fucina.splat import formats
    from fucina.splat.bearings import Bearings

    chosen = formats.format_of(output)
    formats.require_free(output, overwrite)
    read, bearings = formats.load_with_bearings(splats, up)
    if upright:
        if bearings is None:
            log.warning("No cameras are known, so -y is taken to be up. --up names another axis.")
        read, bearings = (bearings or Bearings.of_points(read.means)).levelled(read)
    if chosen.name == "splat" and read.sh[:, 1:].any():
        log.info("A .splat holds no colours that change with the view.")
    count = formats.save(output, read, bearings)
    size = output.stat().st_size
    fields = {"path": output, "splats": count, "bytes": size}
    print_result(as_json, fields, [f"{output}: {count:,} splats, {format_bytes(size)}"])
