"""`fucina splat render`: draw splats as pictures."""

from fucina.cli.options import DeviceOption, ThreadsOption
from fucina.cli.output import print_lines
from fucina.cli.splat.options import (
    BackgroundOption,
    OutputOption,
    OverwriteOption,
    ResolutionOption,
    SceneArgument,
    SplatsArgument,
    SplitOption,
)


def render_command(
    splats: SplatsArgument,
    scene: SceneArgument,
    output: OutputOption,
    split: SplitOption = "test",
    background: BackgroundOption = "white",
    max_resolution: ResolutionOption = None,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
) -> None:
    """Draw splats from a scene's cameras, as PNG files.

    Example: fucina splat render out/splats.ply lego -o out/test
    """
    from fucina.device import open_device
    from fucina.splat import load
    from fucina.splat.evaluation import write_renders
    from fucina.splat.scenes import load_scene

    views = load_scene(scene, max_resolution, hold_out=True).views(split)
    with open_device(device, threads) as opened:
        paths = write_renders(opened, load(splats), views, output, background, overwrite)
    print_lines(map(str, paths))
