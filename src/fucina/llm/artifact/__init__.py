"""Artifacts: standard GGUF files that also record where they came from, and their digests."""

from fucina.llm.artifact.cache import discard_damaged, open_artifact
from fucina.llm.artifact.compile import Blueprint
from fucina.llm.artifact.presets import quant_of
from fucina.llm.artifact.report import Report, describe_blueprint, inspect_model, preview_artifact
from fucina.llm.artifact.verify import Verification, check_tensors, verify_artifact

__all__ = [
    "Blueprint",
    "Report",
    "Verification",
    "check_tensors",
    "describe_blueprint",
    "discard_damaged",
    "inspect_model",
    "open_artifact",
    "preview_artifact",
    "quant_of",
    "verify_artifact",
]
