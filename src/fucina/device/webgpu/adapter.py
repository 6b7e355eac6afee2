"""Finds the adapters that Metal or Vulkan offers, and chooses one."""

import logging
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from fucina.errors import DeviceError

_APIS = ("Metal", "Vulkan")
_BEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


def describe(adapter: Any) -> str:
    through = adapter.info["backend_type"] + ", in software" * is_software(adapter)
    return f"{adapter.info['device']} through {through}"


def choose_adapter(name: str, api: str | None = None, unasked: bool = False) -> Any:
    """Return the strongest adapter of an API, or of either, that has `name` in its own."""
    if not (found := _adapters()):
        mend = "" if sys.platform == "darwin" else " Install your GPU's Vulkan driver."
        raise DeviceError(f"Neither Metal nor Vulkan offers an adapter here.{mend}")
    fitting = [
        adapter
        for adapter in found
        if api in (None, adapter.info["backend_type"]) and name.lower() in describe(adapter).lower()
    ]
    if not fitting:
        named = f" with {name!r} (FUCINA_WEBGPU_ADAPTER) in its name" if name else ""
        others = "; ".join(map(describe, found))
        raise DeviceError(f"There is no {api or 'WebGPU'} adapter{named} here, only {others}.")
    best = fitting[0]
    if unasked and (is_software(best) or not (name or _is_strong(best))):
        raise DeviceError(
            f"{describe(best)} may be slower than the CPU. `--device webgpu` takes it all the same."
        )
    return best


def _is_strong(adapter: Any) -> bool:
    """Apart from Apple's, most integrated GPUs are small, and share the CPU's slow memory."""
    kind, name = adapter.info["adapter_type"], adapter.info["device"]
    return bool(kind == "DiscreteGPU" or name.startswith("Apple M"))


@cache
def _adapters() -> list[Any]:
    logging.getLogger("wgpu").setLevel(logging.CRITICAL)  # Its errors are raised too.
    # Mesa's layer for choosing a GPU looks for a display, and complains where there is none.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    with suppress(RuntimeError):  # The program that calls us has started it already.
        set_instance_extras(backends=_APIS)
    usable = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] in _APIS]
    ranks = {kind: rank for rank, kind in enumerate(_BEST_FIRST)}
    return sorted(usable, key=lambda a: ranks.get(a.info["adapter_type"], ranks["Unknown"]))
