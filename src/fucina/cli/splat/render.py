"""`fucina splat render`: draw splats as pictures."""

import re
from pathlib import Path
from typing import Annotated

import typer

from fucina.cli.options import DeviceOption, ThreadsOption
from fucina.cli.output import print_lines
from fucina.cli.splat.options import (
    AntialiasOption,
    BackgroundOption,
    OverwriteOption,
    ResolutionOption,
    SplatsArgument,
    SplitOption,
    UpOption,
)
from fucina.errors import InputError
from fucina.progress import log

_ORBIT_FRAMES, _ORBIT_SIZE = 90, "960x540"


def render_command(
    splats: SplatsArgument,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A folder for PNG files, or a .gif, .webp or .mp4."),
    ],
    scene: Annotated[
        Path | None, typer.Argument(help="The scene whose cameras to use. Without it, an orbit.")
    ] = None,
    split: SplitOption = "test",
    max_resolution: ResolutionOption = None,
    orbit: Annotated[
        int | None,
        typer.Option(
            min=1, max=10_000, metavar="FRAMES", help="Circle the splats.", show_default="90"
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="WxH", help="Of an orbit's frames.", show_default=_ORBIT_SIZE),
    ] = None,
    up: UpOption = None,
    depth: Annotated[bool, typer.Option("--depth", help="Draw depth as well.")] = False,
    fps: Annotated[int, typer.Option(min=1, max=120, help="Of an animation.")] = 25,
    background: BackgroundOption = "white",
    antialias: AntialiasOption = False,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
) -> None:
    """Draw splats from a scene's cameras or on an orbit, as images or an animation.

    Example: fucina splat render out/splats.ply -o orbit.webp
    """
    from fucina.device import open_device
    from fucina.splat import formats, pictures
    from fucina.splat.bearings import Bearings
    from fucina.splat.scenes import load_scene

    sides, is_animation = _parse_size(size or _ORBIT_SIZE), pictures.is_animation(output)
    if up and scene:
        log.warning("--up is ignored: the scene's cameras say which way is up.")
    if size and scene and not orbit:
        log.warning(
            "--size is ignored: it is an orbit's. --max-resolution shrinks a scene's views."
        )
    if max_resolution and (orbit or not scene):
        log.warning("--max-resolution is ignored: an orbit's frames have --size.")

    stems = None
    if scene is None:
        read, bearings = formats.load_with_bearings(splats, up, antialias)
        cameras = (bearings or Bearings.of_points(read.means)).orbit(orbit or _ORBIT_FRAMES, *sides)
    else:
        read = formats.load_for_scene(splats, antialias)
        loaded = load_scene(scene, max_resolution, hold_out=True)
        if orbit:
            known = [view.camera for views in loaded.splits.values() for view in views]
            cameras = Bearings.of_cameras(known, read.means).orbit(orbit, *sides)
        else:
            cameras = [view.camera for view in loaded.views(split)]
            stems = [view.path.stem for view in loaded.views(split)]

    film, paths = pictures.Film(read, cameras, background, depth), [output]
    with open_device(device, threads) as opened:
        if is_animation:
            pictures.write_animation(opened, film, output, fps, overwrite)
        else:
            paths = pictures.write_images(opened, film, output, stems, overwrite)
    print_lines(map(str, paths))


def _parse_size(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"\s*([1-9]\d{0,5})\s*[x×]\s*([1-9]\d{0,5})\s*", text.lower())):
        raise InputError(f"A size is written as 1920x1080, not {text!r}.")
    return int(sides[1]), int(sides[2])
