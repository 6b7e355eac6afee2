"""`fucina splat render`: draw splats as pictures."""

import re
from pathlib import Path
from typing import Annotated

import typer

from fucina.cli.options import DeviceOption, JsonOption, ThreadsOption, expand_home
from fucina.cli.output import print_result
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
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            callback=expand_home,
            help="A folder for PNG files, or a .gif, .webp or .mp4.",
        ),
    ],
    scene: Annotated[
        Path | None,
        typer.Argument(
            metavar="SCENE", help="The scene whose cameras to use. Without it, an orbit."
        ),
    ] = None,
    split: SplitOption = "test",
    max_resolution: ResolutionOption = None,
    orbit: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10_000,
            metavar="FRAMES",
            help="Circle the splats in so many frames.",
            show_default="90",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="WxH", help="The size of an orbit's frames.", show_default=_ORBIT_SIZE
        ),
    ] = None,
    up: UpOption = None,
    depth: Annotated[bool, typer.Option("--depth", help="Draw depth as well.")] = False,
    fps: Annotated[
        int, typer.Option(min=1, max=120, metavar="N", help="An animation's frames a second.")
    ] = 25,
    background: BackgroundOption = "white",
    antialias: AntialiasOption = False,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Draw splats as images or an animation.

    The cameras are a scene's, or circle the splats.

    \b
    Examples:
      fucina splat render fucina-demo/splats.ply -o orbit.webp
      fucina splat render fucina-demo/splats.ply fucina-demo/demo-scene \\
        -o views
    """
    from fucina.device import open_device
    from fucina.splat import formats, pictures
    from fucina.splat.bearings import Bearings
    from fucina.splat.scenes import load_scene

    sides = _parse_size(size or _ORBIT_SIZE)
    is_animation = pictures.is_animation(output)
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

    film = pictures.Film(read, cameras, background, depth)
    with open_device(device, threads) as opened:
        if is_animation:
            pictures.write_animation(opened, film, output, fps, overwrite)
            paths = [output]
        else:
            paths = pictures.write_images(opened, film, output, stems, overwrite)
    print_result(as_json, {"paths": paths}, map(str, paths))


def _parse_size(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"\s*([1-9]\d{0,5})\s*[x×]\s*([1-9]\d{0,5})\s*", text.lower())):
        raise InputError(f"A size is written as 1920x1080, not {text!r}.")
    return int(sides[1]), int(sides[2])
