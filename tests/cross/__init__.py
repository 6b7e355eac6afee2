"""Builds the CPU's kernels for other processors and systems, and runs them under emulation."""
