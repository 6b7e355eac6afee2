"""Reads llama.cpp's importance matrices: the mean square of each input of each product.

Both of its kinds of file are read: GGUF, and the older `.dat`.
"""

import hashlib
import math
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import FormatError, InputError, StorageError
from fucina.llm.artifact import record
from fucina.llm.artifact.compile import Blueprint
from fucina.llm.artifact.stream import Knowledge
from fucina.llm.formats import F32
from fucina.llm.gguf import read_gguf
from fucina.llm.gguf.layout import MAGIC
from fucina.progress import log
from fucina.sizes import format_bytes

MAX_BYTES = 2**32
_SUMS = ".in_sum2"
_MEND = "Make it again with llama-imatrix."


def with_imatrix(blueprint: Blueprint, path: Path) -> Blueprint:
    """Return a blueprint whose rounding a file guides, and warn of what that does not cover."""
    entries, digest = _read(path)
    squares = _fitting(entries, blueprint.source.graph.weights, path)
    unreached = dict.fromkeys(blueprint.choices, 0)
    for name, values in squares.items():
        # An expert that no token reached has all zeros in a GGUF file, and all ones in a .dat.
        missed = np.flatnonzero(np.ptp(values, axis=1) == 0).tolist()
        unreached[name] = record.report_unreached(name, missed, len(values))
    # llama-imatrix leaves out the embeddings and the head.
    layered = [name for name in blueprint.to_round if name.startswith("blk.")]
    if lacking := [name for name in layered if name not in squares]:
        log.warning(
            "%s has no entry for %d of %d matrices, such as %s. They are rounded without it.",
            *(path, len(lacking), len(layered), lacking[0]),
        )
    counts = np.array(list(unreached.values()), np.uint32)
    keys = {"imatrix_digest": digest, record.UNREACHED: counts}
    return replace(blueprint, known=Knowledge(squares), calibration=keys)


def _read(path: Path) -> tuple[dict[str, Array], str]:
    """Return a file's values by the names of their tensors, and its digest."""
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
            return entries, hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error


def _fitting(
    entries: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], path: Path
) -> dict[str, Array]:
    """Return the entries for a model's tensors, each float32 `[experts, columns]` in any unit."""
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
    return squares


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
