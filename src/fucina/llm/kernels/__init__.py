"""The fused operations of a language model, their references, and each backend's kernels."""

from fucina.device import Device
from fucina.evidence.variants import Choices
from fucina.llm.kernels.backend import Backend
from fucina.llm.kernels.variants import choose

__all__ = ["Backend", "backend_for"]


def backend_for(
    device: Device, deterministic: bool = False, choices: Choices | None = None
) -> Backend:
    """With `deterministic`, logits do not depend on batch or chunking. On the CPU they never do.

    `choices` default to those that an audit stored, and those that the device was opened with.
    """
    backend = _open(device, deterministic)
    backend.choices = choices or choose(device)
    return backend


def _open(device: Device, deterministic: bool) -> Backend:
    if device.backend == "cuda":
        from fucina.llm.kernels.cuda import CudaBackend

        return CudaBackend(device, deterministic)
    if device.backend == "webgpu":
        from fucina.llm.kernels.webgpu import WebGpuBackend

        return WebGpuBackend(device, deterministic)
    from fucina.llm.kernels.cpu import CpuBackend

    return CpuBackend(device)
