"""The buffers between the stages of a step, and the launches that fill them."""

from functools import cached_property

import numpy as np

from fucina.device import Buffer, Device, Launch
from fucina.device.buffer import ceil_div, round_up
from fucina.errors import CapacityError
from fucina.splat.kernels import contracts
from fucina.splat.kernels.launcher import (
    BACKWARD_RUN,
    EMIT_CHUNK,
    Launcher,
    over_blocks,
    over_items,
)
from fucina.splat.kernels.layout import FOOTPRINT, GROUP, STATE, STEP, SUMS
from fucina.splat.kernels.sort import Allocator, RadixSort

MAX_PAIRS = 2**31 - 2**16
"""Pairs are counted in 32 bits, with room for a chunk past the last."""

_SUM_SCOPES = {"BY_PIXEL": 0, "BY_WARP": 1, "BY_TILE": 2}


def room_for_pairs(needed: int, device: Device) -> int:
    """Return the capacity to take when `needed` pairs did not fit."""
    each = 16 + (SUMS.itemsize if device.backend == "cpu" else 0)
    most = min(MAX_PAIRS, device.free_bytes() // each)
    if needed > most:
        raise CapacityError(
            f"One view has {needed:,} pairs of a splat and a tile, and there is room for "
            f"{most:,}. Use a lower resolution or fewer splats."
        )
    return min(needed + needed // 2, most)


class Canvas:
    """The current step's records, and planes for any image up to a size."""

    def __init__(self, memory: Allocator, launcher: Launcher, width: int, height: int) -> None:
        self.memory, self.launcher = memory, launcher
        shapes = launcher.shapes
        self.tiles = ceil_div(width, shapes.tile_width) * ceil_div(height, shapes.tile_height)
        self.step = memory.upload(np.zeros(1, STEP))
        self.state = memory.upload(np.zeros(1, STATE))
        self.image = memory.allocate((4, height, round_up(width, 16)), np.float32)

    @cached_property
    def image_gradient(self) -> Buffer:
        return self.memory.allocate(self.image.shape, np.float32)

    @cached_property
    def errors(self) -> Buffer:
        _, rows, pitch = self.image.shape
        patch = self.launcher.shapes.patch
        patches = ceil_div(rows, patch) * ceil_div(pitch, patch)
        return self.memory.allocate((patches, 4, 2), np.float32)

    def count(self, field: str) -> Buffer:
        """Return one count of the state, as a buffer of its own."""
        return self.state.view((1,), np.int32, dict(STATE.fields or ())[field][1])

    def loss(self, targets: Buffer) -> Launch:
        return over_blocks(
            self.launcher.kernel(contracts.LOSS, PATCH=self.launcher.shapes.patch),
            4 * self.errors.shape[0],
            step=self.step,
            image=self.image,
            targets=targets,
            image_gradient=self.image_gradient,
            errors=self.errors,
        )

    def finish_step(self, plan: Buffer) -> Launch:
        kernel = self.launcher.kernel(contracts.FINISH_STEP)
        return over_items(kernel, 1, plan=plan, step=self.step, state=self.state)


class Pipeline:
    """Draws `parameters` on a canvas, and takes gradients back, with room for `pairs` pairs."""

    def __init__(self, canvas: Canvas, parameters: Buffer, pairs: int) -> None:
        self.canvas, self.parameters, self.pairs = canvas, parameters, pairs
        self._launcher, memory = canvas.launcher, canvas.memory
        self._splats = splats = parameters.shape[0] * GROUP
        self._records = {"step": canvas.step, "state": canvas.state}
        shapes = self._launcher.shapes
        tile_bits = (canvas.tiles - 1).bit_length()
        self.footprints = memory.allocate((splats,), FOOTPRINT)
        self.by_depth = RadixSort(memory, self._launcher, splats, 32, shapes.depth_chunk)
        self.by_tile = RadixSort(memory, self._launcher, pairs, tile_bits, shapes.tile_chunk)
        self.tile_starts = memory.allocate((canvas.tiles + 1,), np.int32)
        self._pair_counts = memory.allocate((splats,), np.int32)
        self._chunk_pairs = memory.allocate((ceil_div(splats, EMIT_CHUNK),), np.int32)
        on_gpu = self._launcher.on_gpu
        self._tile_order = memory.allocate((canvas.tiles,), np.int32) if on_gpu else None

    @cached_property
    def sums(self) -> Buffer:
        """Zero between steps: the kernel that uses the sums clears them."""
        return self.canvas.memory.upload(np.zeros(self._splats, SUMS))

    @cached_property
    def gradients(self) -> Buffer:
        return self.canvas.memory.allocate(self.parameters.shape, np.float32)

    @cached_property
    def _pair_sums(self) -> Buffer | None:
        return None if self._launcher.on_gpu else self.canvas.memory.allocate((self.pairs,), SUMS)

    def forward(self) -> list[Launch]:
        canvas = self.canvas
        project = over_items(
            self._launcher.kernel(contracts.PROJECT),
            self._splats,
            **self._records,
            parameters=self.parameters,
            footprints=self.footprints,
            depth_keys=self.by_depth.unsorted.keys,
            splat_ids=self.by_depth.unsorted.values,
        )
        blend = self._launcher.kernel(contracts.BLEND_FORWARD)
        return [
            project,
            *self.by_depth.launches(canvas.count("splats")),
            *self._emit_pairs(),
            *self.by_tile.launches(canvas.count("pairs")),
            *self._index_tiles(),
            over_blocks(blend, canvas.tiles, **self._tile_lists(), image=canvas.image),
        ]

    def backward(self) -> list[Launch]:
        """From the canvas's `image_gradient` to `gradients`."""
        return [self._blend_backward(), self._project_backward(gradients=self.gradients)]

    def backward_and_update(self, moments: Buffer, statistics: Buffer) -> list[Launch]:
        """From the canvas's `image_gradient` to new parameters."""
        if self._launcher.variants.adam == "fused":
            updates = [self._project_backward(moments=moments, statistics=statistics)]
        else:
            updates = [
                self._project_backward(gradients=self.gradients, statistics=statistics),
                over_items(
                    self._launcher.kernel(contracts.ADAM),
                    self._splats,
                    **self._records,
                    gradients=self.gradients,
                    parameters=self.parameters,
                    moments=moments,
                ),
            ]
        return [self._blend_backward(), *updates]

    def _emit_pairs(self) -> list[Launch]:
        count, scan, emit = (
            self._launcher.kernel(contract, CHUNK=EMIT_CHUNK)
            for contract in (contracts.COUNT_PAIRS, contracts.SCAN_PAIRS, contracts.EMIT_PAIRS)
        )
        common = self._records | {
            "footprints": self.footprints,
            "splat_ids": self.by_depth.sorted.values,
            "pair_counts": self._pair_counts,
            "chunk_pairs": self._chunk_pairs,
        }
        tile_keys, pair_splats = self.by_tile.unsorted
        state = self.canvas.state
        return [
            over_items(count, self._splats, **common, depth_keys=self.by_depth.sorted.keys),
            over_blocks(
                scan, 1, state=state, chunk_pairs=self._chunk_pairs, pair_capacity=self.pairs
            ),
            over_items(emit, self._splats, **common, tile_keys=tile_keys, pair_splats=pair_splats),
        ]

    def _index_tiles(self) -> list[Launch]:
        find = over_items(
            self._launcher.kernel(contracts.FIND_TILE_STARTS),
            self.canvas.tiles + 1,
            state=self.canvas.state,
            tile_keys=self.by_tile.sorted.keys,
            tile_starts=self.tile_starts,
            tiles=self.canvas.tiles,
        )
        if self._tile_order is None:
            return [find]
        order = self._launcher.kernel(contracts.ORDER_TILES)
        starts = self.tile_starts
        return [find, over_blocks(order, 1, tile_starts=starts, tile_order=self._tile_order)]

    def _tile_lists(self) -> dict[str, Buffer | int | None]:
        return {
            "step": self.canvas.step,
            "footprints": self.footprints,
            "pair_splats": self.by_tile.sorted.values,
            "tile_starts": self.tile_starts,
            "tile_order": self._tile_order,
            "tiles": self.canvas.tiles,
        }

    def _blend_backward(self) -> Launch:
        kernel = self._launcher.kernel(
            contracts.BLEND_BACKWARD,
            **_SUM_SCOPES,
            BACKWARD_SUMS=f"BY_{self._launcher.variants.backward.upper()}",
            BACKWARD_RUN=BACKWARD_RUN,
        )
        return over_blocks(
            kernel,
            self.canvas.tiles,
            **self._tile_lists(),
            state=self.canvas.state,
            image=self.canvas.image,
            image_gradient=self.canvas.image_gradient,
            sums=self.sums,
            pair_sums=self._pair_sums,
        )

    def _project_backward(self, **outputs: Buffer) -> Launch:
        kernel = self._launcher.kernel(
            contracts.PROJECT_BACKWARD,
            FUSED_ADAM="moments" in outputs,
            TRAINS="statistics" in outputs,
        )
        return over_items(
            kernel,
            self._splats,
            **self._records,
            parameters=self.parameters,
            footprints=self.footprints,
            sums=self.sums,
            **outputs,
        )
