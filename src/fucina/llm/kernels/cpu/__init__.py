"""Language-model kernels in C11."""

from fucina.llm.kernels.cpu.lowering import CpuBackend

__all__ = ["CpuBackend"]
