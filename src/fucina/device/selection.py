"""Open the device that was asked for, or choose one and say why."""

from collections.abc import Sequence

from fucina.device.base import Device
from fucina.device.cpu import CpuDevice
from fucina.errors import CapacityError, DeviceError, InputError
from fucina.progress import log

BACKENDS = ("cpu", "cuda", "webgpu")


def open_device(
    name: str = "auto", threads: int | None = None, variants: Sequence[str] = ()
) -> Device:
    """Open a backend. `threads` is the size of the CPU's pool; by default, the usable cores."""
    device = _open(name, threads)
    device.variants = variants
    return device


def require_device_name(name: str) -> None:
    if name not in ("auto", *BACKENDS, "metal"):
        names = ", ".join(BACKENDS)
        raise InputError(f"There is no device named {name!r}. Choose auto, {names} or metal.")


def _open(name: str, threads: int | None) -> Device:
    require_device_name(name)
    if name == "auto":
        return _choose(threads)
    if name == "cpu":
        return CpuDevice(threads)
    if name == "cuda":
        from fucina.device.cuda import open_cuda

        return open_cuda()
    from fucina.device.webgpu import open_webgpu

    return open_webgpu("Metal" if name == "metal" else None)


def _choose(threads: int | None) -> Device:
    device = _usable_cuda() or _usable_webgpu() or CpuDevice(threads)
    log.info("Device: %s (%s)", device.backend, device.name)
    if device.backend == "webgpu":  # It has run on few kinds of GPU, and nobody asked for it.
        log.info("%s", device.standing)
    return device


def _usable_cuda() -> Device | None:
    from fucina.device.cuda import nvidia_gpu_present, open_cuda

    try:
        return open_cuda() if nvidia_gpu_present() else None
    except (DeviceError, CapacityError) as error:  # Other programs may have filled it.
        log.warning("This machine has an NVIDIA GPU that fucina cannot use. %s", error)
        return None


def _usable_webgpu() -> Device | None:
    from fucina.device.webgpu import any_gpu_present, open_webgpu

    try:
        return open_webgpu(unasked=True) if any_gpu_present() else None
    except (DeviceError, CapacityError) as error:
        log.info("No GPU is used through WebGPU. %s", error)
        return None
