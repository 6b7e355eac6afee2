"""What this process may use of the machine, within the limits of its container."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_PROCESSORS = Path("/proc/cpuinfo")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def processor_name() -> str:
    brand = macos_setting("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
    return brand or processor_field("model name") or platform.processor() or platform.machine()


def processor_field(name: str) -> str:
    """Return what Linux says under `name` of its first processor. Other systems say nothing."""
    with suppress(OSError), _PROCESSORS.open(errors="replace") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return ""


def macos_setting(name: str) -> bytes:
    """Return the bytes of a `sysctl` value: none if it is unknown, or on another system."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    if sys.platform == "darwin":
        read = ctypes.CDLL("/usr/lib/libSystem.B.dylib").sysctlbyname
        if read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)) == 0:
            return value.raw[: size.value]
    return b""


def usable_cores() -> int:
    """Return the physical cores, or fewer where affinity or a quota allows fewer."""
    limits = [_fast_mac_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    elif hasattr(psutil.Process, "cpu_affinity"):
        with suppress(psutil.Error, OSError):
            limits.append(len(psutil.Process().cpu_affinity()) or limits[0])
    for group in _control_groups("cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return max(1, min(limits))


def available_memory() -> int:
    """Return the bytes to be had without swapping. Cached files count as free."""
    limits = [psutil.virtual_memory().available]
    for group in _control_groups("memory"):
        for limit_file, usage_file, cached_key in _MEMORY_FILES:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit[0].isdigit():
                words = _words(group / "memory.stat")
                cached = dict(zip(words[::2], words[1::2], strict=False)).get(cached_key, 0)
                limits.append(int(limit[0]) - int(usage[0]) + int(cached))
    return max(0, min(limits))


def _fast_mac_cores() -> int:
    """At every barrier, a Mac's other cores would wait for its efficiency cores."""
    kinds = range(int.from_bytes(macos_setting("hw.nperflevels"), "little"))
    return sum(
        int.from_bytes(macos_setting(f"hw.perflevel{kind}.physicalcpu"), "little")
        for kind in kinds
        if not macos_setting(f"hw.perflevel{kind}.name").startswith(b"Efficiency")
    )


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and those above it, version 1 or 2."""
    for entry in _text(_MEMBERSHIP).splitlines():
        _, _, rest = entry.partition(":")
        controllers, _, place = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(place.lstrip("/"))
            # Controllers that share a folder may be listed in another order than its name has.
            for folder in {controllers, controllers and controller}:
                yield from (_CGROUPS / folder / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
