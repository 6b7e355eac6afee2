"""How a record names a model."""

from fucina.evidence.workload import Subject, digest_files
from fucina.llm.artifact import quant_of
from fucina.llm.bench.shapes import Shape
from fucina.llm.gguf import GgufFile
from fucina.llm.sources import file_path


def model_subject(source: str, artifact: GgufFile) -> Subject:
    """A hub id stays whole; a path gives only its last name."""
    path = file_path(source)
    name = path.resolve().name if path.exists() else source
    quant = quant_of(artifact.metadata, artifact.tensors)
    return Subject(name, "real", {"artifact": digest_files(artifact.paths)}, {"quant": quant})


def shape_subject(shape: Shape, quant: str) -> Subject:
    return Subject(f"The shape of {shape.description}", "random", {}, {"quant": quant})
