"""How much memory an adapter has. WebGPU does not say, so a discrete GPU's comes from Vulkan."""

import ctypes
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil

from fucina.device.host import available_memory

_SHARES = {"Metal": 2 / 3, "Vulkan": 1 / 2}
"""How much of the host's whole memory drivers usually allow to a GPU that shares it."""
_UNKNOWN_BYTES = 4 << 30

_APPLICATION_INFO, _INSTANCE_INFO, _MEMORY_PROPERTIES, _MEMORY_BUDGET = 0, 1, 1000059006, 1000237000
_VULKAN_1_1 = 1 << 22 | 1 << 12
_DEVICE_LOCAL = 1
_HEAP_COUNT_AT, _HEAPS_AT, _BUDGETS_AT, _USAGES_AT = 16 + 260, 16 + 264, 16, 16 + 128


def is_shared(info: Mapping[str, Any]) -> bool:
    """Tell whether an adapter's memory is the host's."""
    return bool(info["adapter_type"] != "DiscreteGPU")


def usable_bytes(info: Mapping[str, Any]) -> int:
    """Return what may be allocated on the adapter, beside all that is there now."""
    if is_shared(info):
        allowed = int(_SHARES[info["backend_type"]] * psutil.virtual_memory().total)
        return min(allowed, available_memory())
    budget = vulkan_budget(info["vendor_id"], info["device_id"])
    return _UNKNOWN_BYTES if budget is None else budget


def vulkan_budget(vendor_id: int, device_id: int) -> int | None:
    """Return what is left of the budget of a GPU's largest heap, or else that heap's size."""
    try:
        vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError:
        return None
    with _physical_devices(vulkan) as devices:
        for device in devices:
            properties = ctypes.create_string_buffer(4096)
            vulkan.vkGetPhysicalDeviceProperties(device, properties)
            if struct.unpack_from("II", properties, 8) == (vendor_id, device_id):
                return max(_local_heaps(vulkan, device), default=None)
    return None


@contextmanager
def _physical_devices(vulkan: ctypes.CDLL) -> Iterator[list[ctypes.c_void_p]]:
    application = _struct("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VULKAN_1_1)
    request = _struct("IPIP", _INSTANCE_INFO, 0, 0, ctypes.addressof(application))
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        yield []
        return
    try:
        count, handles = ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
        failed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0
        yield [] if failed else [ctypes.c_void_p(handle) for handle in handles[: count.value]]
    finally:
        vulkan.vkDestroyInstance(instance, None)


def _local_heaps(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> Iterator[int]:
    budgets = _struct("I", _MEMORY_BUDGET)
    memory = _struct("IP", _MEMORY_PROPERTIES, ctypes.addressof(budgets))
    vulkan.vkGetPhysicalDeviceMemoryProperties2(device, memory)
    for heap in range(struct.unpack_from("I", memory, _HEAP_COUNT_AT)[0]):
        size, flags = struct.unpack_from("QI", memory, _HEAPS_AT + 16 * heap)
        if flags & _DEVICE_LOCAL:
            (budget,) = struct.unpack_from("Q", budgets, _BUDGETS_AT + 8 * heap)
            (used,) = struct.unpack_from("Q", budgets, _USAGES_AT + 8 * heap)
            yield max((budget or size) - used, 0)  # A budget counts this process's own buffers.


def _struct(layout: str, *members: int) -> ctypes.Array[ctypes.c_char]:
    """Return a C struct that starts with these members, and has zeros for the rest."""
    return ctypes.create_string_buffer(struct.pack(layout, *members), 1024)
