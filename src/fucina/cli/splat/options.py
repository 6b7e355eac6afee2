"""Arguments and options that several splat commands take."""

from pathlib import Path
from typing import Annotated

import typer

from fucina.cli.options import expand_home

SceneArgument = Annotated[
    Path,
    typer.Argument(
        metavar="SCENE", help="A folder or .zip with transforms*.json, or with a COLMAP model."
    ),
]
SplatsArgument = Annotated[
    Path,
    typer.Argument(
        metavar="SPLATS", help="A .ply, .splat, .spz or .sog, or a folder that train wrote."
    ),
]
OutputOption = Annotated[
    Path,
    typer.Option(
        "--output", "-o", metavar="DIR", callback=expand_home, help="The folder to write to."
    ),
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result.")]
SplitOption = Annotated[
    str,
    typer.Option(
        metavar="train|val|test",
        help="The views to use. In a scene with no split, every 8th is test.",
    ),
]
AntialiasOption = Annotated[
    bool,
    typer.Option("--antialias", help="Draw as trained with --antialias, if the file does not say."),
]
UprightOption = Annotated[bool, typer.Option("--upright", help="Level and centre the splats.")]
UpOption = Annotated[
    str | None,
    typer.Option(
        metavar="AXIS",
        help="Which way is up in the file: x, y, z, -x, -y or -z.",
        show_default="by the cameras it was trained on, or -y",
    ),
]
PortOption = Annotated[
    int,
    typer.Option(
        min=0, max=65535, metavar="N", help="The viewer's port, or the next that is free."
    ),
]
BackgroundOption = Annotated[
    str, typer.Option(metavar="white|black", help="What shows behind the splats.")
]
ResolutionOption = Annotated[
    int | None,
    typer.Option(metavar="PIXELS", help="Shrink images to this long side.", show_default="1920"),
]
MaxSplatsOption = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="The most splats to grow.", show_default="by the photographs' pixels"
    ),
]
