"""Checks a GGUF file: its structure, its graph, its weights and its digests."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fucina.errors import FormatError, InputError
from fucina.llm.artifact import record, rounding, stream
from fucina.llm.families import build_graph
from fucina.llm.families.tensors import Tensor
from fucina.llm.gguf import GgufFile
from fucina.llm.sources import Gguf, SourceName, fetch_gguf, locate
from fucina.progress import log, progress


@dataclass(frozen=True)
class Verification:
    """What was found sound. Without `digests`, a weight changed to another number goes unseen."""

    path: Path
    tensors: int
    digests: bool
    summary: str


def verify_artifact(artifact: SourceName) -> Verification:
    """Check a GGUF file, and raise an error that names the first fault."""
    location = locate(artifact)
    if not isinstance(location, Gguf):
        raise InputError(
            f"{artifact} is not a file. Give a .gguf file, as `fucina compile` writes."
        )
    file = fetch_gguf(location)
    stated = record.own_record(file)
    build_graph(file.metadata, file.tensors, str(file.path))
    count = len(file.tensors)
    if stated is not None:
        if not record.header_is_intact(file):
            raise _mismatch(file, "its header")
        check_tensors(file)
        summary = f"The header and all {count:,} tensors match their digests."
        return Verification(file.path, count, True, summary)
    _check_finite(file)
    inherited = record.read_record(file) is not None
    why = "another tool has quantised it since" if inherited else "fucina did not write it"
    summary = (
        f"The structure is sound, and all {count:,} tensors are finite. The file has no digests "
        f"of its own ({why}), so a changed weight would go unnoticed."
    )
    return Verification(file.path, count, False, summary)


def check_tensors(file: GgufFile) -> None:
    """Compare each tensor with its digest, if the file has digests of its own.

    A header that has changed gets only a warning: people edit templates and settings on purpose.
    """
    if (stated := record.own_record(file)) is None:
        return
    if not record.header_is_intact(file):
        log.warning(
            "The settings in %s have changed since it was compiled. Unless you edited them, the "
            "file is damaged.",
            file.path,
        )
    with _progress(file) as advance:
        for name in file.tensors:
            digest = hashlib.sha256()
            for rows in stream.chunks(Tensor.in_file(file, name)):
                digest.update(rows.data)
                advance(rows.nbytes)
            if name not in stated.tensors or digest.hexdigest() != stated.tensors[name].digest:
                raise _mismatch(file, f"the tensor {name!r}")


def _check_finite(file: GgufFile) -> None:
    with _progress(file) as advance:
        for name, tensor in file.tensors.items():
            for rows in stream.chunks(Tensor.in_file(file, name)):
                values = rounding.decode(rows, tensor.format)
                rounding.finite_peak(values, f"{file.path}: the tensor {name!r}")
                advance(rows.nbytes)


def _progress(file: GgufFile) -> AbstractContextManager[Callable[[int], None]]:
    return progress("Verifying", sum(tensor.nbytes for tensor in file.tensors.values()))


def _mismatch(file: GgufFile, part: str) -> FormatError:
    return FormatError(
        f"{file.path} is damaged or was edited: {part} does not match its digest. "
        "Download it again, or compile it from its checkpoint."
    )
