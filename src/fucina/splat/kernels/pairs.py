"""Two ways to list the pairs of a tile and a splat. Both end sorted by tile, depth and splat."""

import numpy as np

from fucina.device import Buffer, Launch
from fucina.device.buffer import ceil_div
from fucina.splat.kernels import contracts
from fucina.splat.kernels.canvas import Canvas
from fucina.splat.kernels.launcher import EMIT_CHUNK, over_blocks, over_items
from fucina.splat.kernels.sort import Keyed, RadixSort
from fucina.splat.kernels.work import Work

_EMIT_WINDOW = 4096
"""On a GPU, a block lists about this many pairs at most."""


def _sort_of_pairs(canvas: Canvas, pairs: int, bits: int) -> RadixSort:
    launcher = canvas.launcher
    return RadixSort(canvas.memory, launcher, pairs, bits, launcher.shapes.tile_chunk)


class ScannedPairs:
    """Sorts the splats by depth, lists their pairs in that order, and sorts those by tile."""

    BYTES_PER_PAIR = 16

    def __init__(self, canvas: Canvas, footprints: Buffer, pairs: int) -> None:
        self._canvas, self._footprints, self._pairs = canvas, footprints, pairs
        memory, launcher, (splats,) = canvas.memory, canvas.launcher, footprints.shape
        self._by_depth = RadixSort(memory, launcher, splats, 32, launcher.shapes.depth_chunk)
        self._by_tile = _sort_of_pairs(canvas, pairs, (canvas.tiles - 1).bit_length())
        self._pair_counts = memory.allocate((splats,), np.int32)
        self._chunk_pairs = memory.allocate((ceil_div(splats, EMIT_CHUNK),), np.int32)
        self.depths, self.sorted = self._by_depth.unsorted, self._by_tile.sorted

    def work(self) -> list[Work]:
        return [
            *self._by_depth.work(self._canvas.count("splats")),
            *self._emit(),
            *self._by_tile.work(self._canvas.count("pairs")),
        ]

    def _emit(self) -> list[Launch]:
        count, scan, emit = (
            self._canvas.launcher.kernel(contract, CHUNK=EMIT_CHUNK, WINDOW=_EMIT_WINDOW)
            for contract in (contracts.COUNT_PAIRS, contracts.SCAN_PAIRS, contracts.EMIT_PAIRS)
        )
        state, (splats,) = self._canvas.state, self._footprints.shape
        common = {
            "step": self._canvas.step,
            "state": state,
            "footprints": self._footprints,
            "splat_ids": self._by_depth.sorted.values,
            "pair_counts": self._pair_counts,
            "chunk_pairs": self._chunk_pairs,
        }
        tile_keys, pair_splats = self._by_tile.unsorted
        blocks = ceil_div(splats, EMIT_CHUNK) + self._pairs // _EMIT_WINDOW
        return [
            over_items(count, splats, **common, depth_keys=self._by_depth.sorted.keys),
            over_blocks(
                scan, 1, state=state, chunk_pairs=self._chunk_pairs, pair_capacity=self._pairs
            ),
            over_blocks(emit, blocks, **common, tile_keys=tile_keys, pair_splats=pair_splats),
        ]


class AppendedPairs:
    """Lists pairs in no order, through an atomic counter, and sorts them three times."""

    BYTES_PER_PAIR = 48

    def __init__(self, canvas: Canvas, footprints: Buffer, pairs: int) -> None:
        self._canvas, self._footprints, self._pairs = canvas, footprints, pairs
        memory, (splats,) = canvas.memory, footprints.shape
        self._by_splat, self._by_depth, self._by_tile = (
            _sort_of_pairs(canvas, pairs, bits)
            for bits in ((splats - 1).bit_length(), 32, (canvas.tiles - 1).bit_length())
        )
        self._claimed = memory.upload(np.zeros(1, np.uint64))
        self.depths, self.sorted = Keyed.allocate(memory, splats), self._by_tile.sorted

    def work(self) -> list[Work]:
        canvas, kernel = self._canvas, self._canvas.launcher.kernel
        count, state = canvas.count("pairs"), canvas.state
        splats, tiles = self._by_splat.sorted
        key_by_depth = over_items(
            kernel(contracts.KEY_BY_DEPTH),
            self._pairs,
            state=state,
            pair_splats=splats,
            depth_keys=self.depths.keys,
            **self._by_depth.unsorted._asdict(),
        )
        key_by_tile = over_items(
            kernel(contracts.KEY_BY_TILE),
            self._pairs,
            state=state,
            pair_splats=splats,
            pair_tiles=tiles,
            order=self._by_depth.sorted.values,
            **self._by_tile.unsorted._asdict(),
        )
        return [
            *self._append(),
            *self._by_splat.work(count),
            key_by_depth,
            *self._by_depth.work(count),
            key_by_tile,
            *self._by_tile.work(count),
        ]

    def _append(self) -> list[Launch]:
        launcher, (splats, tiles) = self._canvas.launcher, self._by_splat.unsorted
        each = launcher.choices["pairs"] == "atomic"
        common = {"state": self._canvas.state, "claimed": self._claimed}
        append = over_items(
            launcher.kernel(contracts.APPEND_PAIRS, CHUNK=EMIT_CHUNK, CLAIMS_EACH_PAIR=each),
            self._footprints.shape[0],
            **common,
            step=self._canvas.step,
            footprints=self._footprints,
            depth_keys=self.depths.keys,
            pair_splats=splats,
            pair_tiles=tiles,
        )
        total = launcher.kernel(contracts.TOTAL_CLAIMS)
        return [append, over_items(total, 1, **common, pair_capacity=self._pairs)]
