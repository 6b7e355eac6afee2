"""The fused operations of a language model, their references, and each backend's kernels."""

from fucina.device import Device
from fucina.llm.kernels.backend import Backend

__all__ = ["Backend", "backend_for"]


def backend_for(device: Device, deterministic: bool = False) -> Backend:
    """With `deterministic`, logits do not depend on batch or chunking. On the CPU they never do."""
    if device.backend == "cuda":
        from fucina.llm.kernels.cuda import CudaBackend

        return CudaBackend(device, deterministic)
    from fucina.llm.kernels.cpu import CpuBackend

    return CpuBackend(device)
