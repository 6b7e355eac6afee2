"""Rounds matrices to GGUF's block formats, on the CPU, to the same bits at any thread count."""

from fucina.llm.quantiser.kernels import Guide, Quantiser
from fucina.llm.quantiser.searches import SEARCHED

__all__ = ["SEARCHED", "Guide", "Quantiser"]
