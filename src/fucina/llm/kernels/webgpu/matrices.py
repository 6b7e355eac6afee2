"""Binds packed matrices to kernels, in windows where a matrix is more than the device binds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fucina.device import Buffer, reads
from fucina.device.buffer import ceil_div
from fucina.device.contract import Operand
from fucina.llm.kernels.blocks import CODINGS
from fucina.llm.kernels.operations import Weights
from fucina.llm.kernels.terms import Arguments, Constants, Terms
from fucina.llm.kernels.webgpu import layout
from fucina.llm.kernels.webgpu.context import Context

MATRICES: tuple[Operand, ...] = tuple(
    reads(f"weights{i}", np.uint8, (f"bytes{i}",), 16, when=f"ROWS{i}") for i in range(3)
)
WINDOW_SCALARS: dict[str, type[int] | type[float]] = {
    "first_tile": int,
    "tiles": int,
    "two_to_23": float,
}


@dataclass(frozen=True)
class Window:
    """What one launch has of each matrix: whole experts, or some tiles of a single one."""

    experts: range
    tiles: range

    def tiles_of(self, matrix: Weights) -> int:
        return len(range(_tiles(matrix))[self.tiles.start : self.tiles.stop])

    def part_of(self, matrix: Weights) -> Buffer:
        """A matrix that ends before the window gives its first tile, which nothing reads."""
        size, tiles = layout.tile_bytes(matrix.format, matrix.columns), self.tiles_of(matrix)
        first = self.experts.start * _tiles(matrix) + self.tiles.start if tiles else 0
        return matrix.data[size * first : size * (first + max(len(self.experts) * tiles, 1))]


def windows(context: Context, matrices: Sequence[Weights]) -> Iterator[Window]:
    """Yield as few as the device can bind. All the matrices have the same experts, if any."""
    experts, tiles = range(matrices[0].experts or 1), range(max(map(_tiles, matrices)))
    largest = context.gpu.largest_operand
    sizes = [layout.tile_bytes(matrix.format, matrix.columns) for matrix in matrices]
    expert_bytes = max(size * _tiles(matrix) for size, matrix in zip(sizes, matrices, strict=True))
    if expert_bytes <= largest:
        yield from (Window(part, tiles) for part in _cut(experts, largest // expert_bytes))
        return
    for expert in _cut(experts, 1):
        yield from (Window(expert, part) for part in _cut(tiles, max(largest // max(sizes), 1)))


def matrix_terms(context: Context, matrices: Sequence[Weights], window: Window) -> Terms:
    """Return what `MATRICES`, `WINDOW_SCALARS` and `tiles.wgsl` ask for."""
    codings = [CODINGS.get(matrix.format.name) for matrix in matrices]
    constants: Constants = {
        "COLUMNS": matrices[0].columns,
        "QUANTISED": any(codings),
        "FLOATING": not all(codings),
        "LEVELLED": any(coding and coding.levels for coding in codings),
        "SPLICED": context.choices["codes"] == "spliced",
        "ROWS1": 0,
        "ROWS2": 0,
    }
    arguments: Arguments = {
        "first_tile": window.tiles.start,
        "tiles": len(window.tiles),
        "two_to_23": 2.0**23,
    }
    for i, matrix in enumerate(matrices):
        constants |= {f"FORMAT{i}": layout.describe(matrix.format), f"ROWS{i}": matrix.rows}
        arguments[f"weights{i}"] = window.part_of(matrix)
    return constants, arguments


def _tiles(matrix: Weights) -> int:
    return ceil_div(matrix.rows, layout.TILE_ROWS)


def _cut(whole: range, most: int) -> Iterator[range]:
    return (whole[first : first + most] for first in range(0, len(whole), most))
