"""Open the device that was asked for, or choose one and say why."""

from collections.abc import Sequence

from fucina.device.base import Device
from fucina.device.cpu import CpuDevice
from fucina.errors import DeviceError, InputError
from fucina.progress import log

BACKENDS = ("cpu", "cuda")


def open_device(
    name: str = "auto", threads: int | None = None, variants: Sequence[str] = ()
) -> Device:
    """Open a backend. `threads` is the size of the CPU's pool; by default, the usable cores."""
    device = _open(name, threads)
    device.variants = variants
    return device


def _open(name: str, threads: int | None) -> Device:
    if name == "cpu":
        return CpuDevice(threads)
    if name == "cuda":
        from fucina.device.cuda import open_cuda

        return open_cuda()
    if name == "auto":
        return _choose(threads)
    if name in ("webgpu", "metal"):
        raise DeviceError(f"This release has no {name} backend. Use cpu or cuda.")
    raise InputError(f"There is no device named {name!r}. Choose auto, {', '.join(BACKENDS)}.")


def _choose(threads: int | None) -> Device:
    from fucina.device.cuda import nvidia_gpu_present, open_cuda

    device: Device | None = None
    if nvidia_gpu_present():
        try:
            device = open_cuda()
        except DeviceError as error:
            log.warning("This machine has an NVIDIA GPU that fucina cannot use. %s", error)
    device = device or CpuDevice(threads)
    log.info("Device: %s (%s)", device.backend, device.name)
    return device
