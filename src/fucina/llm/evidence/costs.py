"""The least that each launch of a step must read, write and compute."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass

import numpy as np

from fucina.device import Launch
from fucina.device.contract import Access
from fucina.evidence.workload import Arithmetic, Cost
from fucina.llm.kernels import operations as ops

_NOT_PER_TOKEN = ("filters", "states")
_HALF_PRODUCTS = ("matmul", "attend_tokens", "attend_runs")


@dataclass(frozen=True)
class Load:
    """What one step was given."""

    chunks: Sequence[tuple[int, int]]
    """The first position and the length of each."""
    outputs: int

    @property
    def tokens(self) -> int:
        return sum(length for _, length in self.chunks)


def mean_cost(launch: Launch, op: ops.Operation, loads: Sequence[Load]) -> Cost:
    """`launch` is one of those of `op`, and ran once for each of `loads`."""
    matrices = [each for each in _matrices(op) if _share(launch, each)]
    moved, computed = np.mean([_cost(launch, op, matrices, load) for load in loads], axis=0)
    arithmetic = _arithmetic(launch, matrices)
    shape = "prompt" if any(load.tokens > len(load.chunks) for load in loads) else "decode"
    if matrices:
        sizes = max(m.experts for m in matrices), sum(m.rows for m in matrices), matrices[0].columns
        formats = "+".join(dict.fromkeys(each.format.name for each in matrices))
        shape += f" {formats} {'×'.join(str(size) for size in sizes if size)}"
    return Cost(float(moved), float(computed), arithmetic, shape)


def _share(launch: Launch, matrix: ops.Weights) -> float:
    """Return how much of a matrix a launch has: all or none, unless it is too large to bind."""
    parts = [buffer.nbytes for buffer in launch.buffers.values() if buffer.overlaps(matrix.data)]
    return max(parts, default=0) / matrix.data.nbytes


def _arithmetic(launch: Launch, matrices: Sequence[ops.Weights]) -> Arithmetic:
    if launch.kernel.source.suffix == ".wgsl":
        return "f32"
    if launch.kernel.name in _HALF_PRODUCTS:
        return "f16"
    return "i8" if any(each.format.quantised for each in matrices) else "f32"


def _cost(
    launch: Launch, op: ops.Operation, matrices: Sequence[ops.Weights], load: Load
) -> tuple[float, float]:
    """Return the bytes moved, and the operations."""
    at_head = isinstance(op, ops.Sample) or (isinstance(op, ops.Product) and op.rows is not None)
    rows = load.outputs if at_head else load.tokens
    moved, computed = _activation_bytes(launch, op, rows), 0.0
    for matrix in matrices if rows else ():
        share = _share(launch, matrix)
        if isinstance(op, ops.Lookup):
            moved += share * rows * matrix.data.nbytes / matrix.rows
            continue
        used = op.used if isinstance(op, ops.MixExperts) and matrix.experts else 1
        # The experts that some token chooses, if routing is spread evenly.
        moved += share * matrix.data.nbytes * (1 - (1 - used / max(matrix.experts, 1)) ** rows)
        computed += 2 * share * rows * used * matrix.rows * matrix.columns
    if isinstance(op, ops.Attend | ops.ProjectQkv) and "pool" in launch.buffers:
        heads, pool = op.kv.heads, op.kv.pool
        positions, pairs = _attended(op.window, load) if isinstance(op, ops.Attend) else (rows, 0)
        moved += positions * math.prod(pool.shape[2:]) * pool.dtype.itemsize / ops.PAGE
        computed += 4 * pairs * heads.query * heads.size
    if isinstance(op, ops.DeltaRule) and launch.kernel.name == "delta_rule":
        state = op.heads.values * op.heads.key_size * op.heads.value_size
        moved += 2 * 4 * state * len(load.chunks)
        computed += 7 * state * rows  # A decay, and three multiply-adds.
    return moved, computed


def _attended(window: int, load: Load) -> tuple[int, int]:
    """Return the positions that must be read, and the pairs of a token and a position."""
    positions = pairs = 0
    for first, length in load.chunks:
        seen = np.minimum(np.arange(first, first + length) + 1, window or first + length)
        positions, pairs = positions + int(seen[0]) + length - 1, pairs + int(seen.sum())
    return positions, pairs


def _activation_bytes(launch: Launch, op: ops.Operation, rows: int) -> float:
    total = 0
    for name, buffer in launch.buffers.items():
        per_token = len(buffer.shape) == 2 and buffer.dtype.kind == "f"
        is_scratch = launch.kernel.contract[name].access is Access.SCRATCH
        if not per_token or is_scratch or name in _NOT_PER_TOKEN:
            continue
        if isinstance(op, ops.MixExperts) and buffer.shape[0] > op.x.shape[0]:
            total += buffer[: rows * op.used].nbytes  # A row for each expert that a token uses.
        else:
            total += buffer[:rows].nbytes
    return total


def _matrices(part: object) -> Iterator[ops.Weights]:
    if isinstance(part, ops.Weights):
        yield part
    elif is_dataclass(part):
        for value in vars(part).values():
            yield from _matrices(value)
