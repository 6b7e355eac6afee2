"""`fucina splat view`: look at splats in a browser."""

from contextlib import suppress

from fucina.cli.options import DeviceOption, ThreadsOption
from fucina.cli.splat.options import AntialiasOption, PortOption, SplatsArgument, UpOption
from fucina.extras import needing


def view_command(
    splats: SplatsArgument,
    up: UpOption = None,
    antialias: AntialiasOption = False,
    port: PortOption = 8080,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
) -> None:
    """Look at splats in a browser.

    The viewer is served to this machine alone, until Ctrl-C.

    \b
    Example:
      fucina splat view fucina-demo/splats.ply
    """
    from fucina.device import open_device
    from fucina.splat.bearings import Bearings
    from fucina.splat.formats import load_with_bearings

    with needing("viewer", "The viewer"):
        from fucina.splat.viewer.stage import show

    read, bearings = load_with_bearings(splats, up, antialias)
    with open_device(device, threads) as opened, suppress(KeyboardInterrupt):
        show(opened, read, bearings or Bearings.of_points(read.means), splats.name, port)
