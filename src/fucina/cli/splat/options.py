"""Arguments and options that several splat commands take."""

from pathlib import Path
from typing import Annotated

import typer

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
