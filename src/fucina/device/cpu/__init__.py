"""The CPU backend: C11 kernels on a persistent pool of threads."""

from fucina.device.cpu.backend import CpuDevice
from fucina.device.cpu.compiler import CCompiler

__all__ = ["CCompiler", "CpuDevice"]
