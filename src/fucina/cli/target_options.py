"""The options that say what `check`, `profile`, `ab`, `audit` and `bench` work on."""

from pathlib import Path
from typing import Annotated

import typer

from fucina.cli.options import expand_home

TargetArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL_OR_SCENE", help="A model, or the folder of a scene.")
]
ShapeOption = Annotated[
    str | None,
    typer.Option(
        "--shape", metavar="SHAPE", help="In place of a model, random weights: 1.7b, 8b or 30b-a3b."
    ),
]
MixtureOption = Annotated[
    str | None,
    typer.Option(
        metavar="PRESET",
        help="The format of a checkpoint or a shape, such as F16 or Q4_K_M.",
        show_default="Q8_0",
    ),
]
PromptOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Tokens in a model's prompt.", show_default="128"),
]
DecodeOption = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Tokens decoded after the prompt.", show_default="16"),
]
DepthOption = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Tokens cached before the prompt.", show_default="0"),
]
BatchOption = Annotated[
    int | None,
    typer.Option(min=1, max=128, metavar="N", help="Sequences side by side.", show_default="1"),
]
CheckpointOption = Annotated[
    Path | None,
    typer.Option(
        "--from",
        metavar="PATH",
        callback=expand_home,
        help="The point in a scene's training to start at: a run's folder, checkpoint or .ply.",
    ),
]
ResolutionOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="PIXELS", help="Shrink a scene's photographs to this long side."),
]
