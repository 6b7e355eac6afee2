"""The language-model kernels for NVIDIA GPUs. `docs/kernels/cuda.md` says how they work."""

from fucina.llm.kernels.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
