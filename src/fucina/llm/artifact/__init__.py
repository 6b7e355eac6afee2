"""Artifacts: standard GGUF files that also record where they came from, and their digests."""

from fucina.llm.artifact.cache import open_artifact
from fucina.llm.artifact.compile import compile_artifact
from fucina.llm.artifact.presets import quant_of
from fucina.llm.artifact.report import Report, inspect_model, preview_artifact
from fucina.llm.artifact.verify import Verification, check_tensors, verify_artifact

__all__ = [
    "Report",
    "Verification",
    "check_tensors",
    "compile_artifact",
    "inspect_model",
    "open_artifact",
    "preview_artifact",
    "quant_of",
    "verify_artifact",
]
