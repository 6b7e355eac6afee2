"""Describes a model, or the artifact that it would compile to, without reading its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fucina.errors import FormatError, UnsupportedError
from fucina.llm.artifact import presets, record
from fucina.llm.artifact.compile import Blueprint, plan_artifact
from fucina.llm.families import build_graph
from fucina.llm.gguf import GgufFile, Metadata, TensorInfo, lay_out
from fucina.llm.sources import Gguf, SourceName, gguf_header, locate, open_source

_LONGEST_ARRAY = 16
_LONGEST_TEXT = 2**16


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: tuple[int, ...]
    format: str
    bytes: int
    reason: str | None


@dataclass(frozen=True)
class Report:
    """Plain values, ready for JSON. `problem` says why fucina cannot run the model, if so."""

    source: str
    architecture: str
    quant: str
    parameters: int
    bytes: int
    problem: str | None
    source_digests: dict[str, str]
    metadata: dict[str, Any]
    tensors: list[TensorReport]
    calibration: dict[str, Any] | None = None


def inspect_model(model: SourceName) -> Report:
    """Describe a GGUF file, even one that cannot run, or a checkpoint as it is stored."""
    location = locate(model)
    if isinstance(location, Gguf):
        return _inspect_file(gguf_header(location))
    source = open_source(location)
    shapes = source.graph.weights
    tensors = lay_out((name, shape, source.tensors[name].format) for name, shape in shapes.items())
    size = sum(tensor.nbytes for tensor in tensors.values())
    return _report(source.name, source.metadata, tensors, size, {})


def preview_artifact(source: SourceName, quant: str | None = None) -> Report:
    """Describe the artifact that a source compiles to at a preset."""
    return describe_blueprint(plan_artifact(locate(source), quant))


def describe_blueprint(plan: Blueprint) -> Report:
    reasons = {name: choice.reason for name, choice in plan.choices.items()}
    return _report(plan.source.name, plan.draft, plan.tensors, plan.size(), reasons)


def _inspect_file(file: GgufFile) -> Report:
    reasons, digests, problem, calibration = {}, {}, None, None
    try:
        if stated := record.own_record(file):
            reasons = {name: entry.reason for name, entry in stated.tensors.items()}
            digests, calibration = stated.sources, _calibration(stated)
        build_graph(file.metadata, file.tensors, "The file")
    except (FormatError, UnsupportedError) as error:
        problem = str(error)
    report = _report(str(file.path), file.typed_metadata(), file.tensors, file.stamp[0], reasons)
    return replace(report, problem=problem, source_digests=digests, calibration=calibration)


def _calibration(stated: record.Record) -> dict[str, Any] | None:
    shown = {name: _brief(value) for name, value in stated.calibration.items()}
    if isinstance(counts := stated.calibration.get(record.UNREACHED), np.ndarray):
        pairs = zip(stated.tensors, counts.tolist(), strict=False)
        shown[record.UNREACHED] = {name: count for name, count in pairs if count}
    return shown or None


def _report(
    name: str,
    metadata: Metadata,
    tensors: Mapping[str, TensorInfo],
    size: int,
    reasons: Mapping[str, str],
) -> Report:
    shown = {key: _brief(value) for key, value in record.without_record(metadata).items()}
    return Report(
        source=name,
        architecture=str(shown.get("general.architecture", "unknown")),
        quant=presets.quant_of(metadata, tensors),
        parameters=sum(math.prod(tensor.shape) for tensor in tensors.values()),
        bytes=size,
        problem=None,
        source_digests={},
        metadata=shown,
        tensors=[
            TensorReport(t.name, t.shape, t.format.name, t.nbytes, reasons.get(t.name))
            for t in tensors.values()
        ],
    )


def _brief(value: Any) -> Any:
    """Return a value that JSON can hold, with only a count in place of a vocabulary."""
    if isinstance(value, str):
        return value if len(value) <= _LONGEST_TEXT else f"[{len(value):,} characters]"
    if isinstance(value, list | tuple | np.ndarray):
        short = len(value) <= _LONGEST_ARRAY
        return [_brief(item) for item in value] if short else f"[{len(value):,} items]"
    if isinstance(value, float | np.floating):
        # Going through text gives 1e-05 for a float32, and not 9.999999747378752e-06.
        return float(str(value)) if math.isfinite(value) else str(value)
    return value.item() if isinstance(value, np.generic) else value
