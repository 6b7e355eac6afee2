"""NVIDIA GPUs, through the driver API and NVRTC. Importing this package loads neither."""

import os
import sys
from pathlib import Path

from fucina.device.cuda.gpu import Gpu
from fucina.errors import DeviceError, InputError
from fucina.extras import needing

__all__ = ["Gpu", "nvidia_gpu_present", "open_cuda"]

_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
_LEAST_SHARED_BYTES = 99 * 1024


def nvidia_gpu_present() -> bool:
    """Tell whether NVIDIA's driver has left its traces here, without loading it."""
    if sys.platform == "win32":
        return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32/nvcuda.dll").exists()
    return any(Path(name).exists() for name in _DRIVER_FILES)


def open_cuda() -> Gpu:
    """Open the first visible GPU.

    To run as a lesser one would, `FUCINA_CUDA_HOPPER=0` switches Hopper's features off, and
    `FUCINA_CUDA_SHARED_BYTES` caps the shared memory of a block.
    """
    cap = os.environ.get("FUCINA_CUDA_SHARED_BYTES", "")
    if cap and not (cap.isdecimal() and int(cap) >= _LEAST_SHARED_BYTES):
        raise InputError(
            f"FUCINA_CUDA_SHARED_BYTES must be {_LEAST_SHARED_BYTES} or more, not {cap!r}."
        )
    with needing("cuda", "CUDA", DeviceError):
        from fucina.device.cuda.backend import CudaDevice
    return CudaDevice(os.environ.get("FUCINA_CUDA_HOPPER") != "0", int(cap) if cap else None)
