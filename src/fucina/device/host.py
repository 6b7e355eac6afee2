"""What this process may use of the machine, within the limits of its container."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def processor_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def usable_cores() -> int:
    """Return the physical cores, or fewer where affinity or a quota allows fewer."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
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


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and those above it, version 1 or 2."""
    for entry in _words(_MEMBERSHIP):
        _, _, rest = entry.partition(":")
        controllers, _, place = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(place.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
