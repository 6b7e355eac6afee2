"""GPUs behind Metal or Vulkan, through `wgpu`. Importing this package does not load it."""

import os
import sys
from pathlib import Path
from typing import Literal

from fucina.device.webgpu.gpu import FEATURES, WebGpu
from fucina.errors import DeviceError, InputError
from fucina.extras import mend

__all__ = ["WebGpu", "any_gpu_present", "open_webgpu"]

_DRIVER_FILES = ("dri/renderD*", "nvidiactl", "dxg")
_SERIES = "0.33"
"""Of `wgpu`. Its C library is called directly, and another's might end the process."""


def any_gpu_present() -> bool:
    """Tell, without loading a driver, whether there may be a GPU. Only Linux can say no."""
    return sys.platform != "linux" or any(any(Path("/dev").glob(name)) for name in _DRIVER_FILES)


def open_webgpu(api: Literal["Metal"] | None = None, unasked: bool = False) -> WebGpu:
    """Open the strongest adapter, or the first whose name holds `FUCINA_WEBGPU_ADAPTER`.

    If it is opened `unasked`, it must be one that is likely to be faster than the CPU.
    To run as a lesser one would, `FUCINA_WEBGPU_WITHOUT` lists features to leave off.
    """
    without = set(os.environ.get("FUCINA_WEBGPU_WITHOUT", "").replace(",", " ").split())
    if unknown := sorted(without - FEATURES.keys()):
        raise InputError(
            f"FUCINA_WEBGPU_WITHOUT may list {', '.join(FEATURES)}; not {unknown[0]!r}."
        )
    try:
        import wgpu

        if not wgpu.__version__.startswith(f"{_SERIES}."):
            raise DeviceError(
                f"fucina needs wgpu {_SERIES}, and found {wgpu.__version__}. {mend('webgpu')}"
            )
        from fucina.device.webgpu.adapter import choose_adapter
        from fucina.device.webgpu.backend import WebGpuDevice
    except ImportError as error:
        raise DeviceError(f"WebGPU needs the webgpu extra ({error}). {mend('webgpu')}") from error
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"wgpu could not load its library: {error}") from error
    adapter = choose_adapter(os.environ.get("FUCINA_WEBGPU_ADAPTER", ""), api, unasked)
    return WebGpuDevice(adapter, without)
