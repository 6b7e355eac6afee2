"""`fucina devices`: what this machine can run on, and what would mend the rest."""

from fucina.cli.options import JsonOption, ThreadsOption
from fucina.cli.output import columns, print_result
from fucina.errors import DeviceError
from fucina.sizes import format_bytes


def devices_command(threads: ThreadsOption = None, as_json: JsonOption = False) -> None:
    """List the devices, and how to mend those that cannot be used.

    \b
    Example:
      fucina devices
    """
    from fucina.device.selection import BACKENDS, open_device

    entries: list[dict[str, object]] = []
    rows = []
    for backend in BACKENDS:
        try:
            with open_device(backend, threads) as device:
                free = device.free_bytes()
        except DeviceError as error:
            entries.append({"device": backend, "usable": False, "reason": str(error)})
            rows.append((backend, f"Not usable. {error}"))
        else:
            facts = {"name": device.name, "free_bytes": free, "standing": device.standing}
            entries.append({"device": backend, "usable": True, **facts})
            rows.append((backend, f"{device.name}; {format_bytes(free)} free"))
            if device.standing:
                rows.append(("", device.standing))
    print_result(as_json, {"devices": entries}, columns(rows))
