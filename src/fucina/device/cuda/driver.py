"""Find the driver and a GPU, and turn the driver's status codes into errors."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from fucina.errors import CapacityError, DeviceError

NEEDED_VERSION = 13000
"""The CUDA version that the driver must support, as 1000 * major + 10 * minor."""
LEAST_CAPABILITY = (8, 0)

_USE_THE_CPU = "or use `--device cpu`"


def checked(result: tuple[Any, ...]) -> Any:
    """Return the value or values of a driver call that succeeded."""
    if status := result[0]:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise CapacityError("The GPU is out of memory. Stop other programs that use it.")
        raise DeviceError(f"The CUDA driver reported {status.name}.")
    return result[1] if len(result) == 2 else result[1:]


class Context:
    """The first GPU's primary context, which lasts as long as the process."""

    def __init__(self) -> None:
        self.driver = f"CUDA {_dotted(_start_driver())}"
        self.device = checked(cu.cuDeviceGet(0))
        name = checked(cu.cuDeviceGetName(256, self.device))
        self.name: str = name.partition(b"\0")[0].decode(errors="replace")
        major, minor = (self.query(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.capability = major, minor
        if self.capability < LEAST_CAPABILITY:
            raise DeviceError(
                f"{self.name} has compute capability {major}.{minor}, and fucina needs 8.0 "
                f"(Ampere) or later. Choose another GPU with CUDA_VISIBLE_DEVICES, {_USE_THE_CPU}."
            )
        self._handle = checked(cu.cuDevicePrimaryCtxRetain(self.device))

    def query(self, attribute: str) -> int:
        code = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return int(checked(cu.cuDeviceGetAttribute(code, self.device)))

    def bus_id(self) -> str:
        """Return the GPU's PCI address, by which NVML knows it too."""
        return str(checked(cu.cuDeviceGetPCIBusId(32, self.device)).partition(b"\0")[0].decode())

    def enter(self) -> None:
        """Make the context the calling thread's."""
        checked(cu.cuCtxSetCurrent(self._handle))

    def release_with(self, owner: object, release: Callable[..., object], *handles: Any) -> None:
        """Call `release(*handles)` when `owner` goes, on whichever thread that happens."""

        def finish() -> None:
            # After a kernel's fault every call fails, and that has been reported already.
            cu.cuCtxSetCurrent(self._handle)
            release(*handles)

        weakref.finalize(owner, finish).atexit = False


class Stream:
    """A queue of work. `with` gives its handle to one thread at a time, inside the context."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._lock = threading.RLock()
        context.enter()
        self._handle = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def __enter__(self) -> Any:
        self.context.enter()
        self._lock.acquire()
        if self._handle is None:
            self._lock.release()
            raise DeviceError("The device has been closed.")
        return self._handle

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def close(self) -> None:
        with self._lock:
            if self._handle is not None:
                self.context.enter()
                cu.cuStreamSynchronize(self._handle)
                cu.cuStreamDestroy(self._handle)
                self._handle = None


def _start_driver() -> int:
    try:
        status, version = cu.cuDriverGetVersion()
    except RuntimeError as error:
        raise DeviceError(
            "No NVIDIA driver was found, so there is no CUDA device. Install driver 580 or later "
            f"(in a container, pass `--gpus all`), {_USE_THE_CPU}."
        ) from error
    if not status and version < NEEDED_VERSION:
        raise DeviceError(
            f"The NVIDIA driver supports CUDA {_dotted(version)}, and fucina needs CUDA "
            f"{_dotted(NEEDED_VERSION)}. Install driver 580 or later, {_USE_THE_CPU}."
        )
    (status,) = cu.cuInit(0)
    if status and status != cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError(
            f"The NVIDIA driver did not start ({status.name}). See whether `nvidia-smi` works, "
            f"{_USE_THE_CPU}."
        )
    if status or not checked(cu.cuDeviceGetCount()):
        raise DeviceError(
            f"The NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES, {_USE_THE_CPU}."
        )
    return int(version)


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
