"""Streams weights from a source to their formats, in memory that does not grow with the model."""

import hashlib
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from fucina.device.buffer import Array
from fucina.device.cpu import CpuDevice
from fucina.errors import StorageError
from fucina.llm.artifact import rounding
from fucina.llm.families.tensors import Rows, Tensor
from fucina.llm.formats import Format
from fucina.llm.gguf import TensorInfo
from fucina.llm.pipeline import in_order
from fucina.llm.quantiser import Guide, Quantiser, guide_by_squares
from fucina.llm.quantiser.contracts import STRIP
from fucina.llm.sources import Source

_CHUNK_WEIGHTS = 2**18  # Rounding a chunk takes about 5 MB.
_SEARCH_WEIGHTS = 2**20  # So does a search, which needs no arrays in between.
_MAX_THREADS = 16
_HASH_BYTES = 2**20


@dataclass(frozen=True)
class Knowledge:
    """What is known of a source's tensors, beyond their values."""

    squares: Mapping[str, Array] = field(default_factory=dict)
    """The mean squares of their inputs, `[experts, columns]`."""
    rounded: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors that are in their final formats already."""


def chunks(tensor: Tensor, rows: range | None = None, weights: int | None = None) -> Iterator[Rows]:
    """Yield a tensor's stored rows, or a range of them, about so many `weights` at a time."""
    rows = range(tensor.rows) if rows is None else rows
    step = max(1, (weights or _CHUNK_WEIGHTS) // tensor.shape[-1])
    if step > STRIP:  # The quantiser takes rows in strips of so many.
        step -= step % STRIP
    stride = max(step, tensor.grain)
    for first in rows[::stride]:
        read = tensor.read(first, min(stride, rows.stop - first))
        yield from (read[start : start + step] for start in range(0, len(read), step))


def matrices(tensor: Tensor) -> list[range]:
    """Return the rows of each expert, or all rows as one range."""
    height = tensor.shape[-2]
    return [range(i * height, (i + 1) * height) for i in range(math.prod(tensor.shape[:-2]))]


def label_of(source: Source, name: str) -> str:
    return f"{source.name}: the tensor {source.tensors[name].origin!r}"


def converted(
    source: Source, targets: Iterable[TensorInfo], known: Knowledge, threads: int
) -> Generator[Rows, None, None]:
    """Yield the chunks of one target after another, while threads round the next few."""
    own = threading.local()

    def search(rows: Rows, stored: Format, wanted: Format, guide: Guide, label: str) -> Rows:
        values = rounding.searchable(rows, stored, wanted, label)
        if not hasattr(own, "quantiser"):
            own.quantiser = Quantiser(devices.enter_context(CpuDevice(threads=1)))
        quantiser: Quantiser = own.quantiser
        return quantiser.quantise(values, wanted, guide).rows()

    def jobs(target: TensorInfo) -> Iterator[Callable[[], Rows]]:
        tensor, label = source.tensors[target.name], label_of(source, target.name)
        stored, wanted = tensor.format, target.format
        squares = known.squares.get(target.name)
        guided = squares is not None and wanted.quantised
        if target.name in known.rounded:
            for rows in chunks(known.rounded[target.name]):
                yield partial(np.asarray, rows)  # Nothing is left to do.
        elif stored == wanted or (rounding.has_reference(wanted) and not guided):
            for rows in chunks(tensor):
                yield partial(rounding.convert, rows, stored, wanted, label)
        else:
            for expert, span in enumerate(matrices(tensor)):
                guide = guide_by_squares(None if squares is None else squares[expert])
                for rows in chunks(tensor, span, _SEARCH_WEIGHTS):
                    yield partial(search, rows, stored, wanted, guide, label)

    with ExitStack() as devices, ThreadPoolExecutor(min(threads, _MAX_THREADS)) as pool:
        every_job = (job for target in targets for job in jobs(target))
        yield from in_order(pool, lambda job: job(), every_job)


def file_digest(path: Path, advance: Callable[[int], None]) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while data := file.read(_HASH_BYTES):
                digest.update(data)
                advance(len(data))
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    return digest.hexdigest()
