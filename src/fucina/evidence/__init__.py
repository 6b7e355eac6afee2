"""Proof that kernels are right and fast, on the machine at hand."""
