"""Registers a short name, for a model that is seen to be able to run."""

from fucina.errors import InputError, UnsupportedError
from fucina.llm.artifact import inspect_model, presets, preview_artifact
from fucina.llm.sources import Gguf, locate, registry
from fucina.llm.sources.location import lasting_name


def name_model(name: str, model: str, quant: str | None, overwrite: bool) -> registry.Entry:
    """No weights are downloaded. If `model` is itself a registered name, its entry is copied."""
    registry.check_new_name(name, overwrite)
    known = registry.find(model) or registry.Entry(lasting_name(model))
    quant = quant or known.quant
    report = inspect_model(model)
    if report.problem:
        raise UnsupportedError(report.problem)
    if quant is not None and not isinstance(locate(model), Gguf):
        quant = preview_artifact(model, quant).quant
    elif quant is not None and presets.preset_name(quant) != report.quant:
        raise InputError(f"{model} is {report.quant}, and a GGUF file runs as it is.")
    entry = registry.Entry(known.source, quant)
    registry.register(name, entry, overwrite)
    return entry
