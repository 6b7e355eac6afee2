"""Runs CUDA kernels on the CPU: a check of their logic, and no evidence about a GPU."""

from tests.simulator.device import KernelFaultError, SimulatedCuda

__all__ = ["KernelFaultError", "SimulatedCuda"]
