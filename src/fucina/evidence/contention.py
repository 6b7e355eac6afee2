"""Whether other programs used the processor or the GPU while something was timed."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from fucina.device import Device

BUSY_CORES = 0.3
"""Others may use this much of one logical core. Even on another core they share the memory."""
BUSY_GPU = 0.05
_LEAST_SECONDS = 0.25  # The system counts in hundredths.
_GPU_SAMPLE_SECONDS = 1.1  # NVML's mean covers up to a second.


@dataclass
class Contention:
    contended: bool = False
    other_cores: float = 0.0
    """What other processes, and a hypervisor, took of the cores that this process may use."""
    other_gpu: float | None = None
    """How busy the GPU was just before or after, while this process left it idle."""
    notes: list[str] = field(default_factory=list)


@contextmanager
def watch(device: Device) -> Iterator[Contention]:
    """Yield a finding that is filled in when the block ends."""
    found = Contention()
    gpu_before = _idle_gpu_load(device, found)
    start, others = time.monotonic(), _seconds_of_others()
    yield found
    time.sleep(max(0, start + _LEAST_SECONDS - time.monotonic()))
    found.other_cores = max(0, _seconds_of_others() - others) / (time.monotonic() - start)
    # A GPU's host needs only a core for itself, and one for the driver.
    crowded = device.on_host or len(_cores()) - found.other_cores < 2
    if found.other_cores > BUSY_CORES and crowded:
        found.contended = True
        found.notes.append(f"Other programs kept {found.other_cores:.1f} cores busy.")
    if gpu_before is not None:
        found.other_gpu = max(gpu_before, _idle_gpu_load(device, found) or 0)
        if found.other_gpu > BUSY_GPU:
            found.contended = True
            found.notes.append(f"Other programs kept the GPU {found.other_gpu:.0%} busy.")


def _cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _seconds_of_others() -> float:
    cores, busy = _cores(), 0.0
    for index, times in enumerate(psutil.cpu_times(percpu=True)):
        if index in cores:  # A guest's time is also in the user's.
            spare = ("idle", "iowait", "guest", "guest_nice")
            busy += sum(value for name, value in times._asdict().items() if name not in spare)
    own = os.times()  # The children are compilers.
    return busy - own.user - own.system - own.children_user - own.children_system


def _idle_gpu_load(device: Device, found: Contention) -> float | None:
    """Ask NVML about the whole GPU: in a container, its process ids are not ours to compare."""
    if (bus_id := getattr(device, "bus_id", None)) is None:
        if device.backend == "webgpu" and not device.software:
            found.notes.append("The GPU's load is unknown: WebGPU does not tell.")
        return None
    try:
        import pynvml  # type: ignore[import-untyped]
    except ImportError:
        found.notes.append("The GPU's load is unknown. Run `pip install nvidia-ml-py`.")
        return None
    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id())
            device.synchronize()
            time.sleep(_GPU_SAMPLE_SECONDS)
            return float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu) / 100
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        found.notes.append(f"The GPU's load is unknown. NVML says: {error}.")
        return None
