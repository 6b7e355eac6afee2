"""The fused operations of a language model, their references, and each backend's kernels."""

from fucina.device import Device
from fucina.llm.kernels.backend import Backend

__all__ = ["Backend", "backend_for"]


def backend_for(device: Device) -> Backend:
    if device.backend == "cuda":
        from fucina.llm.kernels.cuda import CudaBackend

        return CudaBackend(device)
    from fucina.llm.kernels.cpu import CpuBackend

    return CpuBackend(device)
