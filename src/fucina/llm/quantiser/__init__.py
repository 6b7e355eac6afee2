"""Rounds matrices to GGUF's block formats, on the CPU, to the same bits at any thread count."""

from fucina.llm.quantiser.guide import Guide, guide_by_squares
from fucina.llm.quantiser.kernels import Quantiser
from fucina.llm.quantiser.searches import SEARCHED

__all__ = ["SEARCHED", "Guide", "Quantiser", "guide_by_squares"]
