"""The language-model kernels in WGSL, for Metal and Vulkan."""

from fucina.llm.kernels.webgpu.backend import WebGpuBackend

__all__ = ["WebGpuBackend"]
