"""Compiles a source into an artifact, a few rows at a time."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fucina.errors import InputError, StorageError, format_bytes
from fucina.llm.artifact import presets, record, rounding
from fucina.llm.artifact.plan import Choice, choose_formats
from fucina.llm.families.tensors import Rows
from fucina.llm.gguf import Metadata, TensorInfo, gguf_size, lay_out, write_gguf
from fucina.llm.gguf.layout import ALIGNMENT_KEY
from fucina.llm.sources import Location, Source, SourceName, locate, open_source
from fucina.progress import log, progress
from fucina.storage import require_disk

# A chunk and its temporaries take about 5 MB, and only a few are under way at a time.
_CHUNK_WEIGHTS = 2**18
_MAX_THREADS = 4
_QUANTIZATION_VERSION = 2  # llama.cpp's number for today's block layouts


@dataclass(frozen=True)
class Blueprint:
    """All that is known of an artifact before any weight is read."""

    source: Source
    quant: str
    choices: dict[str, Choice]
    tensors: dict[str, TensorInfo]

    def metadata(self, files: Mapping[str, str], digests: Mapping[str, str]) -> Metadata:
        """Return the artifact's keys, with the digests of source files and of tensors so far."""
        keys = {key: value for key, value in self.source.metadata.items() if key != ALIGNMENT_KEY}
        keys[presets.FILE_TYPE_KEY] = presets.FILE_TYPES[self.quant]
        keys["general.quantization_version"] = _QUANTIZATION_VERSION
        sources = {name: files.get(name, record.NO_DIGEST) for name in self.source.files}
        entries = {
            name: record.Entry(
                choice.format.name, choice.reason, digests.get(name, record.NO_DIGEST)
            )
            for name, choice in self.choices.items()
        }
        return record.recorded(keys, self.tensors, record.Record(sources, entries))

    def size(self) -> int:
        return gguf_size(self.metadata({}, {}), self.tensors)


def compile_artifact(
    source: SourceName, output: SourceName, quant: str | None = None, *, threads: int | None = None
) -> Path:
    """Compile a hub id, a checkpoint's folder or a GGUF file to `output`, and return that path.

    `quant` is F32, F16, BF16, Q8_0 or Q4_0. The default is Q8_0, except that a GGUF file which is
    already quantised keeps its formats. At most `threads` threads, and never more than four, round the
    weights; their number does not change the result.
    """
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads must be a whole number of at least 1, not {threads!r}.")
    path = _output_path(output)
    write_artifact(plan_artifact(locate(source), quant), path, threads)
    return path


def plan_artifact(location: Location, quant: str | None) -> Blueprint:
    preset = presets.DEFAULT if quant is None else presets.writable_preset(quant)
    source = open_source(location)
    record.require_known_version(source.metadata, source.name)
    quantised = any(tensor.format.quantised for tensor in source.tensors.values())
    if quantised and quant is None:
        preset = presets.quant_of(source.metadata, source.tensors)
        formats = {name: source.tensors[name].format for name in source.graph.weights}
        choices = {name: Choice(format, "as in the source") for name, format in formats.items()}
    else:
        choices = choose_formats(source.graph, preset)
    if quant is None:
        log.info("Weights are %s by default; --quant chooses another format.", preset)
    elif quantised:
        log.info("The source is already quantised; its checkpoint would give a better model.")
    shapes = source.graph.weights
    tensors = lay_out((name, shapes[name], choice.format) for name, choice in choices.items())
    return Blueprint(source, preset, choices, tensors)


def write_artifact(blueprint: Blueprint, path: Path, threads: int | None = None) -> None:
    """Fetch what the source lacks, and write the artifact. Too little disk is refused first."""
    source, size = blueprint.source, blueprint.size()
    try:
        _require_room(source, path, size)
    except OSError as error:
        raise StorageError(f"Could not write {path}: {error.strerror}.") from error
    if source.downloads:
        total = sum(download.nbytes for download in source.downloads)
        log.info("Downloading %s (%s).", source.name, format_bytes(total))
    for download in source.downloads:
        download.fetch()
    log.info("Compiling %s to %s (%s).", source.name, blueprint.quant, format_bytes(size))

    threads = min(threads or os.cpu_count() or 1, _MAX_THREADS)
    digests: dict[str, str] = {}
    files: dict[str, str] = {}
    with progress("Compiling", size) as advance, ThreadPoolExecutor(threads) as pool:

        def contents(tensor: TensorInfo) -> Iterator[Rows]:
            digest = hashlib.sha256()
            for rows in _converted(pool, source, tensor):
                digest.update(rows.data)
                advance(rows.nbytes)
                yield rows
            digests[tensor.name] = digest.hexdigest()

        def amend() -> Metadata:
            files.update(zip(source.files, pool.map(_digest, source.files.values()), strict=True))
            return blueprint.metadata(files, digests)

        write_gguf(path, blueprint.metadata({}, {}), blueprint.tensors, contents, amend)


def _output_path(output: SourceName) -> Path:
    if not isinstance(output, str | os.PathLike) or "\0" in os.fspath(output):
        raise InputError(f"{output!r} is not the name of a file.")
    return Path(os.path.expanduser(output))  # noqa: PTH111 (pathlib's raises for an unknown user)


def _require_room(source: Source, path: Path, size: int) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device. Name a file, such as model.gguf.")
    if path.exists() and any(
        file.exists() and path.samefile(file) for file in source.files.values()
    ):
        raise InputError(f"{path} is the source of this compile. Choose another output.")
    if source.downloads:
        cache, fetched = source.downloads[0].path, sum(file.nbytes for file in source.downloads)
        require_disk(cache, fetched)
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if nearest.stat().st_dev == cache.parent.stat().st_dev:
            size += fetched
    require_disk(path, size)


def _converted(pool: Executor, source: Source, target: TensorInfo) -> Iterator[Rows]:
    tensor = source.tensors[target.name]
    label = f"{source.name}: the tensor {tensor.origin!r}"
    step = max(1, _CHUNK_WEIGHTS // tensor.shape[-1])
    stride = max(step, tensor.grain)

    def chunks() -> Iterator[Rows]:
        for first in range(0, tensor.rows, stride):
            rows = tensor.read(first, min(stride, tensor.rows - first))
            yield from (rows[start : start + step] for start in range(0, len(rows), step))

    def convert(rows: Rows) -> Rows:
        return rounding.convert(rows, tensor.format, target.format, label)

    return _in_order(pool, convert, chunks())


def _in_order(
    pool: Executor, work: Callable[[Rows], Rows], items: Iterable[Rows]
) -> Iterator[Rows]:
    """Like `pool.map`, but it takes up items only as results are used, which bounds memory."""
    pending: deque[Future[Rows]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) == 2 * _MAX_THREADS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
