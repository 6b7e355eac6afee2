"""Checks a GGUF file: its structure, its graph, its weights and its digests."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fucina.errors import FormatError, InputError
from fucina.llm.artifact import record, rounding
from fucina.llm.families import build_graph
from fucina.llm.families.tensors import Rows
from fucina.llm.gguf import GgufFile, TensorInfo, read_gguf
from fucina.llm.sources import GgufPath, SourceName, locate
from fucina.progress import progress

_CHUNK_WEIGHTS = 2**18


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
    if not isinstance(location, GgufPath):
        raise InputError(
            f"{artifact} is not a file. Give a .gguf file, as `fucina compile` writes."
        )
    file = read_gguf(location.path)
    stated = record.read_record(file)
    build_graph(file.metadata, file.tensors, str(file.path))
    count = len(file.tensors)
    with progress("Verifying", sum(info.nbytes for info in file.tensors.values())) as advance:
        if stated is not None and not record.is_inherited(file, stated):
            _check_digests(file, stated, advance)
            summary = f"The header and all {count:,} tensors match their digests."
            return Verification(file.path, count, True, summary)
        for tensor in file.tensors.values():
            for rows in _chunks(file, tensor, advance):
                label = f"{file.path}: the tensor {tensor.name!r}"
                rounding.finite_peak(rounding.decode(rows, tensor.format), label)
    why = "fucina did not write it" if stated is None else "another tool has quantised it since"
    summary = (
        f"The structure is sound, and all {count:,} tensors are finite. The file has no digests "
        f"of its own ({why}), so a changed weight would go unnoticed."
    )
    return Verification(file.path, count, False, summary)


def _check_digests(file: GgufFile, stated: record.Record, advance: Callable[[int], None]) -> None:
    if not record.header_is_intact(file):
        raise FormatError(
            f"{file.path} is damaged or was edited: its header does not match its digest. "
            "Download or compile it again."
        )
    for name, tensor in file.tensors.items():
        digest = hashlib.sha256()
        for rows in _chunks(file, tensor, advance):
            digest.update(rows.data)
        if name not in stated.tensors or digest.hexdigest() != stated.tensors[name].digest:
            raise FormatError(
                f"{file.path} is damaged: the tensor {name!r} does not match its digest. "
                "Download or compile it again."
            )


def _chunks(file: GgufFile, tensor: TensorInfo, advance: Callable[[int], None]) -> Iterator[Rows]:
    step = max(1, _CHUNK_WEIGHTS // tensor.shape[-1])
    for first in range(0, tensor.rows, step):
        rows = file.read_rows(tensor.name, first, min(step, tensor.rows - first))
        advance(rows.nbytes)
        yield rows
