"""An artifact's weights, repacked for a backend and kept in the cache.

The file is the placement's bytes, then a JSON binding, then the binding's length in eight bytes.
The binding names all that the bytes depend on; a file with any other is stale, and is rebuilt.
It also holds the digest of the bytes.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fucina.device import Buffer
from fucina.device.buffer import Array, round_up
from fucina.device.host import usable_cores
from fucina.llm.artifact import check_tensors, rounding
from fucina.llm.compiler.graph import Matrix, Vector
from fucina.llm.families import Tensor
from fucina.llm.families.tensors import pick_rows
from fucina.llm.formats import Q8_0
from fucina.llm.gguf import GgufFile
from fucina.llm.kernels.backend import PACK_ROWS
from fucina.llm.pipeline import in_order
from fucina.llm.runtime.placement import Placement
from fucina.progress import log, progress
from fucina.sizes import format_bytes
from fucina.storage import atomic_write, cache_dir, require_disk
from fucina.version import VERSION

FORMAT_VERSION = 1
_PIECE_WEIGHTS = 2**19
_HUGE_PAGE = 2**21  # Linux caches aligned writes of this size as pages that map whole.
_MAX_WORKERS = 8
_MAX_BINDING_BYTES = 2**16


@dataclass(frozen=True)
class Piece:
    """Rows of a weight that are packed together, and where they go."""

    weight: Matrix | Vector
    first_row: int
    rows: int
    offset: int


def deploy(artifact: GgufFile, placement: Placement) -> Buffer:
    """Return the artifact's weights on the device, after packing them if the cache has none."""
    binding = _binding(artifact, placement)
    name = f"{_stem(artifact.path)}-{binding['layout']}"
    # A split model's part has a name of its own, so that it never replaces the whole.
    part = "" if placement.whole else f"-part-{binding['placement'][:16]}"
    path = cache_dir("deployments") / f"{name}{part}.bin"
    _announce_widening(artifact, placement)
    if not binding.items() <= _read_binding(path).items():
        check_tensors(artifact)
        _remove_orphans(path.parent)
        for of_another_split in path.parent.glob(f"{name}-part-*.bin") if part else ():
            with suppress(OSError):
                of_another_split.unlink()
        require_disk(path, placement.size)
        _build(path, artifact, placement, binding)
    return placement.backend.device.map_file(path)[: placement.size]


def _binding(artifact: GgufFile, placement: Placement) -> dict[str, Any]:
    plan = [(part, span, placement.formats[part.tensor]) for part, span in placement.spans.items()]
    states = [part.stat() for part in artifact.paths]
    return {
        "version": FORMAT_VERSION,
        "fucina": VERSION,
        "artifact": str(artifact.path.resolve()),
        # Another file can be given the same size and time, but not the same inode and its time.
        "stamp": [*artifact.stamp, *(n for s in states for n in (s.st_ino, s.st_ctime_ns))],
        "layout": placement.backend.layout,
        "placement": hashlib.sha256(repr(plan).encode()).hexdigest(),
        "bytes": placement.size,
    }


def deployments_of(artifact: Path) -> list[Path]:
    return sorted(cache_dir("deployments").glob(f"{_stem(artifact)}-*.bin"))


def discard_damaged_deployments(artifact: Path) -> None:
    """Check an artifact's deployments against their digests, which a start has no time for."""
    for path in deployments_of(artifact):
        binding, digest = _read_binding(path), hashlib.sha256()
        with path.open("rb") as file:
            left = int(binding.get("bytes", 0))
            while block := file.read(min(left, _HUGE_PAGE)):
                digest.update(block)
                left -= len(block)
        if digest.hexdigest() != binding.get("digest"):
            path.unlink()
            log.warning("The cached deployment %s was damaged. The next run rebuilds it.", path)


def _announce_widening(artifact: GgufFile, placement: Placement) -> None:
    matrices = {weight.tensor for weight in placement.spans if isinstance(weight, Matrix)}
    tensors = [artifact.tensors[name] for name in matrices]
    if widened := [each for each in tensors if each.format != placement.formats[each.name]]:
        log.warning(
            "This device has no kernels for %s. Those weights run as Q8_0, which is slower and "
            "takes %s in place of %s.",
            ", ".join(sorted({each.format.name for each in widened})),
            format_bytes(sum(each.rows * Q8_0.row_bytes(each.shape[-1]) for each in widened)),
            format_bytes(sum(each.nbytes for each in widened)),
        )


def _stem(artifact: Path) -> str:
    return hashlib.sha256(os.fsencode(artifact.resolve())).hexdigest()[:24]


def pack_piece(
    tensors: Mapping[str, Tensor], placement: Placement, piece: Piece
) -> tuple[int, Array]:
    """Return a piece's offset among the weights, and what goes there."""
    weight, weight_format = piece.weight, placement.formats[piece.weight.tensor]
    tensor = tensors[weight.tensor]
    if isinstance(weight, Matrix):
        rows = pick_rows(tensor.read, weight.sources(piece.first_row, piece.rows))
        if tensor.format != weight_format:
            rows = rounding.convert(rows, tensor.format, weight_format, repr(weight.tensor))
        return piece.offset, placement.backend.pack(weight_format, rows)
    values = rounding.decode(tensor.read(0, tensor.rows), tensor.format).ravel()
    return piece.offset, values[weight.sources()]


def _build(path: Path, artifact: GgufFile, placement: Placement, binding: dict[str, Any]) -> None:
    tensors = {name: Tensor.in_file(artifact, name) for name in artifact.tensors}
    pack, all_pieces = partial(pack_piece, tensors, placement), pieces(placement, placement.spans)
    with (
        atomic_write(path) as file,
        progress("Packing weights", placement.size) as advance,
        ThreadPoolExecutor(min(usable_cores(), _MAX_WORKERS)) as pool,
    ):
        digest = hashlib.sha256()
        for block in _huge_pages(in_order(pool, pack, all_pieces), placement.size):
            digest.update(block)
            advance(file.write(block))
        tail = json.dumps(binding | {"digest": digest.hexdigest()}).encode()
        file.write(tail + len(tail).to_bytes(8, "little"))


def _huge_pages(parts: Iterable[tuple[int, Array]], size: int) -> Iterator[bytearray]:
    """Join arrays, at their offsets, into `size` bytes, and yield those in whole huge pages."""
    pending, done = bytearray(), 0
    for offset, part in parts:
        pending += bytes(offset - done - len(pending)) + part.tobytes()
        if whole := len(pending) // _HUGE_PAGE * _HUGE_PAGE:
            yield pending[:whole]
            del pending[:whole]
            done += whole
    yield pending.ljust(size - done, b"\0")


def pieces(placement: Placement, weights: Iterable[Matrix | Vector]) -> Iterator[Piece]:
    for weight in weights:
        span = placement.spans[weight]
        if isinstance(weight, Vector):
            yield Piece(weight, 0, 1, span.start)
            continue
        weight_format, offset = placement.formats[weight.tensor], span.start
        step = round_up(max(1, _PIECE_WEIGHTS // weight.columns), PACK_ROWS)
        for expert in range(max(weight.experts, 1)):
            for done in range(0, weight.rows, step):
                rows = min(step, weight.rows - done)
                yield Piece(weight, expert * weight.rows + done, rows, offset)
                offset += placement.backend.packed_bytes(weight_format, rows, weight.columns)


def _read_binding(path: Path) -> dict[str, Any]:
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
