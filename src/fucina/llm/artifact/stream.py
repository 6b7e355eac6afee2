"""Streams weights from a source to their formats, in memory that does not grow with the model."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fucina.errors import StorageError
from fucina.llm.artifact import rounding
from fucina.llm.families.tensors import Rows, Tensor
from fucina.llm.gguf import TensorInfo
from fucina.llm.pipeline import in_order
from fucina.llm.sources import Source

_CHUNK_WEIGHTS = 2**18  # Rounding a chunk takes about 5 MB.
_MAX_THREADS = 4
_HASH_BYTES = 2**20


def chunks(tensor: Tensor) -> Iterator[Rows]:
    """Yield a tensor's stored rows, a few at a time."""
    step = max(1, _CHUNK_WEIGHTS // tensor.shape[-1])
    stride = max(step, tensor.grain)
    for first in range(0, tensor.rows, stride):
        rows = tensor.read(first, min(stride, tensor.rows - first))
        yield from (rows[start : start + step] for start in range(0, len(rows), step))


def converted(
    source: Source, targets: Iterable[TensorInfo], threads: int
) -> Generator[Rows, None, None]:
    """Yield the chunks of one target after another, while threads round the next few."""

    def jobs() -> Iterator[Callable[[], Rows]]:
        for target in targets:
            tensor = source.tensors[target.name]
            label = f"{source.name}: the tensor {tensor.origin!r}"
            for rows in chunks(tensor):
                yield partial(rounding.convert, rows, tensor.format, target.format, label)

    with ThreadPoolExecutor(min(threads, _MAX_THREADS)) as pool:
        yield from in_order(pool, lambda job: job(), jobs())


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
