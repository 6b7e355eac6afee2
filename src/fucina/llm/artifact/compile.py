"""Compiles a source into an artifact, a few rows at a time."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fucina.device.host import usable_cores
from fucina.errors import InputError, StorageError
from fucina.llm.artifact import presets, record, stream
from fucina.llm.artifact.plan import Choice, apply_rules, choose_formats
from fucina.llm.artifact.rules import Rule
from fucina.llm.artifact.verify import check_tensors
from fucina.llm.families.tensors import Rows
from fucina.llm.gguf import Metadata, TensorInfo, gguf_size, lay_out, write_gguf
from fucina.llm.gguf.layout import ALIGNMENT_KEY, MAGIC
from fucina.llm.sources import (
    Gguf,
    Location,
    Source,
    SourceName,
    fetch_gguf,
    file_path,
    open_source,
)
from fucina.llm.sources.downloads import missing_bytes
from fucina.llm.text import keys
from fucina.progress import log, progress
from fucina.sizes import format_bytes
from fucina.storage import require_disk

_QUANTIZATION_VERSION = 2  # llama.cpp's number for today's block layouts
_KEPT = "as in the source"
_RECORD_BYTES = 200  # More than a tensor or a source file takes of an artifact's record.


@dataclass(frozen=True)
class Blueprint:
    """All that is known of an artifact before it is written."""

    source: Source
    quant: str
    choices: dict[str, Choice]
    known: stream.Knowledge = field(default_factory=stream.Knowledge)
    calibration: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        shapes = self.source.graph.weights
        return lay_out((name, shapes[name], choice.format) for name, choice in self.choices.items())

    @cached_property
    def to_round(self) -> list[str]:
        """The tensors that get a quantised format which they do not have in the source."""
        return [
            name
            for name, choice in self.choices.items()
            if choice.format.quantised and choice.format != self.source.tensors[name].format
        ]

    def metadata(self, files: Mapping[str, str], digests: Mapping[str, str]) -> Metadata:
        """Return the artifact's keys, with the digests of source files and of tensors so far."""
        values = {key: value for key, value in self.source.metadata.items() if key != ALIGNMENT_KEY}
        if self.quant in presets.FILE_TYPES:
            values[presets.FILE_TYPE_KEY] = presets.FILE_TYPES[self.quant]
        values["general.quantization_version"] = _QUANTIZATION_VERSION
        sources = {name: files.get(name, record.NO_DIGEST) for name in self.source.files}
        entries = {
            name: record.Entry(
                choice.format.name, choice.reason, digests.get(name, record.NO_DIGEST)
            )
            for name, choice in self.choices.items()
        }
        stated = record.Record(sources, entries, self.calibration)
        return record.recorded(values, self.tensors, stated)

    @cached_property
    def draft(self) -> Metadata:
        """The artifact's keys before any digest is known. They take as many bytes as the last."""
        return self.metadata({}, {})

    def size(self) -> int:
        return self._size

    @cached_property
    def _size(self) -> int:
        return gguf_size(self.draft, self.tensors)


def require_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise InputError(f"threads must be a whole number of at least 1, not {threads!r}.")


def check_source(location: Location) -> None:
    """Refuse a damaged GGUF file, or the damage would get digests that vouch for it."""
    if isinstance(location, Gguf):
        check_tensors(fetch_gguf(location))


def plan_artifact(location: Location, quant: str | None, rules: Sequence[Rule] = ()) -> Blueprint:
    """Choose each tensor's format. This downloads a hub model's small files, and no weights."""
    preset = presets.writable_preset(quant)
    source = open_source(location)
    if keys.TOKENS not in source.metadata:
        log.warning("%s has no tokenizer, so the model will take token ids only.", source.name)
    packed = [name for name in source.graph.weights if source.tensors[name].format.quantised]
    if packed and isinstance(location, Gguf):
        if quant is None:
            stored = as_stored(source)
            return replace(stored, choices=apply_rules(source.graph, stored.choices, rules))
        log.info("The source is already quantised; its checkpoint would give a better model.")
    presets.announce_default(quant)
    choices = choose_formats(source.graph, preset, _own_key_bytes(source))
    if not isinstance(location, Gguf) and preset != "F32":  # These have no finer original.
        choices |= {name: Choice(source.tensors[name].format, _KEPT, fixed=True) for name in packed}
    return Blueprint(source, preset, apply_rules(source.graph, choices, rules))


def as_stored(source: Source) -> Blueprint:
    """Return the plan that changes no tensor."""
    choices = {name: Choice(source.tensors[name].format, _KEPT) for name in source.graph.weights}
    return Blueprint(source, presets.quant_of(source.metadata, source.tensors), choices)


def _own_key_bytes(source: Source) -> int:
    """Bound the bytes of the keys that an artifact has, and llama.cpp's conversion has not."""
    tokenizer = str(source.metadata.get(keys.OUTLINE, "")).encode()
    return len(tokenizer) + _RECORD_BYTES * (len(source.tensors) + len(source.files) + 8)


def write_artifact(blueprint: Blueprint, path: Path, threads: int | None = None) -> None:
    """Fetch what the source lacks, and write the artifact. Too little disk is refused first."""
    source, size = blueprint.source, blueprint.size()
    require_room(source, path, size)
    source.fetch()
    log.info("Compiling %s to %s (%s).", source.name, blueprint.quant, format_bytes(size))
    _write(blueprint, path, size, threads or usable_cores())


def _write(blueprint: Blueprint, path: Path, size: int, threads: int) -> None:
    files = blueprint.source.files
    digests: dict[str, str] = {}
    work = size + sum(file.stat().st_size for file in files.values())
    chunks = stream.converted(
        blueprint.source, blueprint.tensors.values(), blueprint.known, threads
    )
    with progress("Compiling", work) as advance, closing(chunks):

        def contents(tensor: TensorInfo) -> Iterator[Rows]:
            digest, left = hashlib.sha256(), tensor.nbytes
            while left > 0:
                rows = next(chunks)
                digest.update(rows.data)
                left -= rows.nbytes
                advance(rows.nbytes)
                yield rows
            digests[tensor.name] = digest.hexdigest()

        def amend() -> Metadata:
            sources = {name: stream.file_digest(file, advance) for name, file in files.items()}
            return blueprint.metadata(sources, digests)

        write_gguf(path, blueprint.draft, blueprint.tensors, contents, amend)


def output_path(output: SourceName) -> Path:
    path = file_path(output)
    if os.fspath(output).endswith(("/", os.sep)):
        raise InputError(f"{output} is a folder. Name a file, such as model.gguf.")
    return path


def require_room(source: Source, path: Path, size: int) -> None:
    """Refuse an output that cannot be written, or has no room for `size` bytes and downloads."""
    try:
        _require_room(source, path, size)
    except OSError as error:
        raise StorageError(f"Could not write {path}: {error.strerror}.") from error


def _require_room(source: Source, path: Path, size: int) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device. Name a file, such as model.gguf.")
    if path.exists() and any(
        file.exists() and path.samefile(file) for file in source.files.values()
    ):
        raise InputError(f"{path} is the source of this compile. Choose another output.")
    if path.exists() and not _is_replaceable(path):
        raise InputError(f"{path} exists, and is no GGUF file. Choose another output.")
    if fetched := missing_bytes(source.downloads):
        cache = source.downloads[0].path
        require_disk(cache, fetched)
        if _disk(path) == _disk(cache):
            size += fetched
    require_disk(path, size)


def _is_replaceable(path: Path) -> bool:
    """An older model is, even a damaged one, and so is an empty file."""
    if path.suffix.lower() == ".gguf":
        return True
    with path.open("rb") as file:
        return file.read(len(MAGIC)) in (MAGIC, b"")


def _disk(path: Path) -> int:
    return next(folder for folder in path.absolute().parents if folder.exists()).stat().st_dev
