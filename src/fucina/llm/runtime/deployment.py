"""An artifact's weights, repacked for a backend and kept in the cache.

The file is the placement's bytes, then a JSON binding, then the binding's length in eight bytes.
The binding names all that the bytes depend on; a file with any other is stale, and is rebuilt.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fucina.device import Buffer
from fucina.device.buffer import Array, round_up
from fucina.device.host import usable_cores
from fucina.llm.artifact import check_tensors, rounding
from fucina.llm.compiler.graph import Matrix, Vector
from fucina.llm.gguf import GgufFile
from fucina.llm.kernels.backend import PACK_ROWS
from fucina.llm.pipeline import in_order
from fucina.llm.runtime.placement import Placement
from fucina.progress import progress
from fucina.storage import atomic_write, cache_dir, require_disk

FORMAT_VERSION = 1
_PIECE_WEIGHTS = 2**19
_HUGE_PAGE = 2**21  # Linux caches aligned writes of this size as pages that map whole.
_MAX_WORKERS = 8
_MAX_BINDING_BYTES = 2**16


@dataclass(frozen=True)
class _Piece:
    """Rows of a weight that are packed together, and where they go."""

    weight: Matrix | Vector
    first_row: int
    rows: int
    offset: int


def deploy(artifact: GgufFile, placement: Placement) -> Buffer:
    """Return the artifact's weights on the device, after packing them if the cache has none."""
    source = artifact.path.resolve()
    name = f"{hashlib.sha256(os.fsencode(source)).hexdigest()[:24]}-{placement.backend.layout}"
    path = cache_dir("deployments") / f"{name}.bin"
    plan = [
        (weight, span, placement.formats[weight.tensor]) for weight, span in placement.spans.items()
    ]
    binding = {
        "version": FORMAT_VERSION,
        "artifact": str(source),
        "stamp": list(artifact.stamp),
        "layout": placement.backend.layout,
        "placement": hashlib.sha256(repr(plan).encode()).hexdigest(),
        "bytes": placement.size,
    }
    if _read_binding(path) != binding:
        check_tensors(artifact)
        _remove_orphans(path.parent)
        require_disk(path, placement.size)
        _build(path, artifact, placement, json.dumps(binding).encode())
    return placement.backend.device.map_file(path)[: placement.size]


def _build(path: Path, artifact: GgufFile, placement: Placement, binding: bytes) -> None:
    def pack(piece: _Piece) -> tuple[int, Array]:
        weight, weight_format = piece.weight, placement.formats[piece.weight.tensor]
        rows = artifact.read_rows(weight.tensor, piece.first_row, piece.rows)
        if isinstance(weight, Matrix):
            return piece.offset, placement.backend.pack(weight_format, _pair(rows, weight.paired))
        values = rounding.decode(rows, weight_format).ravel()
        return piece.offset, _pair(values[weight.first : weight.first + weight.size], weight.paired)

    with (
        atomic_write(path) as file,
        progress("Packing weights", placement.size) as advance,
        ThreadPoolExecutor(min(usable_cores(), _MAX_WORKERS)) as pool,
    ):
        pending = bytearray()
        for offset, packed in in_order(pool, pack, _pieces(placement)):
            pending += bytes(offset - file.tell() - len(pending)) + packed.tobytes()
            if whole := len(pending) // _HUGE_PAGE * _HUGE_PAGE:
                advance(file.write(pending[:whole]))
                del pending[:whole]
        file.write(pending.ljust(placement.size - file.tell(), b"\0"))
        file.write(binding + len(binding).to_bytes(8, "little"))


def _pair(rows: Array, run: int) -> Array:
    """Interleave the two halves of each run of rows. A run of 0 leaves them as they are."""
    if not run:
        return rows
    return rows.reshape(-1, 2, run // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _pieces(placement: Placement) -> Iterator[_Piece]:
    for weight, span in placement.spans.items():
        if isinstance(weight, Vector):
            yield _Piece(weight, 0, 1, span.start)
            continue
        weight_format, offset = placement.formats[weight.tensor], span.start
        grain = math.lcm(PACK_ROWS, weight.paired or 1)
        step = round_up(max(1, _PIECE_WEIGHTS // weight.columns), grain)
        for expert in range(max(weight.experts, 1)):
            for done in range(0, weight.rows, step):
                rows = min(step, weight.rows - done)
                yield _Piece(weight, weight.first_row + expert * weight.rows + done, rows, offset)
                offset += placement.backend.packed_bytes(weight_format, rows, weight.columns)


def _read_binding(path: Path) -> dict[str, object]:
    """Return a whole deployment's binding; for any other file, or none, an empty one."""
    with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        length = min(int.from_bytes(file.read(8), "little"), _MAX_BINDING_BYTES)
        start = file.seek(-8 - length, os.SEEK_END)
        binding = json.loads(file.read(length))
        if isinstance(binding, dict) and binding.get("bytes") == start:
            return binding
    return {}


def _remove_orphans(folder: Path) -> None:
    """Delete the deployments of artifacts that are gone: each is as large as its model."""
    for path in folder.glob("*.bin"):
        artifact = _read_binding(path).get("artifact")
        with suppress(OSError):
            if isinstance(artifact, str) and not Path(artifact).exists():
                path.unlink()
