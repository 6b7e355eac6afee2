"""Reads llama.cpp's importance matrices: the mean square of each input of each product.

Both of its kinds of file are read: GGUF, and the older `.dat`.
"""

import hashlib
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import FormatError, InputError, StorageError, format_bytes
from fucina.llm.formats import F32
from fucina.llm.gguf import read_gguf
from fucina.llm.gguf.layout import MAGIC
from fucina.progress import log

MAX_BYTES = 2**32
_SUMS = ".in_sum2"
_MEND = "Make it again with llama-imatrix."


@dataclass(frozen=True)
class Imatrix:
    digest: str
    squares: dict[str, Array]
    """By tensor, float32 `[experts, columns]` in any unit; all alike where no token reached."""


def read_imatrix(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> Imatrix:
    """Return the entries of a file for a model whose tensors have these shapes."""
    try:
        if not path.is_file():
            raise InputError(f"There is no importance matrix at {path}.")
        if (size := path.stat().st_size) > MAX_BYTES:
            raise FormatError(
                f"{path} has {format_bytes(size)}, too much for an importance matrix."
            )
        with path.open("rb") as file:
            is_gguf = file.read(len(MAGIC)) == MAGIC
            entries = _gguf_entries(path) if is_gguf else _older_entries(path)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error

    squares = {}
    for name in filter(entries.__contains__, shapes):
        values, shape = entries[name], (math.prod(shapes[name][:-2]), shapes[name][-1])
        if values.size != math.prod(shape):
            raise InputError(
                f"{path} is for another model: it has {values.size:,} values for {name!r}, "
                f"which needs {math.prod(shape):,}."
            )
        if not (np.isfinite(values) & (values >= 0)).all():
            raise FormatError(f"{path} has a negative value, NaN or infinity for {name!r}. {_MEND}")
        squares[name] = values.reshape(shape)
    if not squares:
        raise InputError(f"{path} is for another model: it names none of this one's tensors.")
    if others := len(entries) - len(squares):
        log.warning("%s has entries for %d tensors that this model lacks.", path, others)
    return Imatrix(digest, squares)


def _gguf_entries(path: Path) -> dict[str, Array]:
    """Sums serve as well as means, since only the ratios within a row count."""
    file = read_gguf(path)
    sums = [info for name, info in file.tensors.items() if name.endswith(_SUMS)]
    if not sums or any(info.format != F32 for info in sums):
        raise FormatError(f"{path} is a GGUF file, but not an importance matrix. {_MEND}")
    return {
        info.name.removesuffix(_SUMS): file.read_rows(info.name, 0, info.rows).view("<f4")
        for info in sums
    }


def _older_entries(path: Path) -> dict[str, Array]:
    """After their count, each entry is a name, a count of calls, and a run of floats."""
    data, entries = path.read_bytes(), {}
    try:
        offset, (count,) = 4, struct.unpack_from("<I", data)
        if not 0 < count <= len(data) // 16:
            raise ValueError
        for _ in range(count):
            (length,) = struct.unpack_from("<I", data, offset)
            name, _, size = struct.unpack_from(f"<{length}sII", data, offset + 4)
            offset += 12 + length
            entries[name.decode()] = np.frombuffer(data, "<f4", size, offset)
            offset += 4 * size
    except (struct.error, ValueError):
        raise FormatError(f"{path} is not an importance matrix, or is cut off. {_MEND}") from None
    return entries
