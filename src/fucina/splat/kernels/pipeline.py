"""The buffers between the stages of a step, and the launches that fill them."""

from functools import cached_property

import numpy as np

from fucina.device import Buffer, Device, Launch
from fucina.errors import CapacityError
from fucina.splat.kernels import contracts
from fucina.splat.kernels.canvas import Canvas
from fucina.splat.kernels.launcher import BACKWARD_RUN, Launcher, over_blocks, over_items
from fucina.splat.kernels.layout import GROUP, SUMS, TENSORS
from fucina.splat.kernels.pairs import AppendedPairs, ScannedPairs
from fucina.splat.kernels.variants import sums_in_order
from fucina.splat.kernels.work import Work

MAX_PAIRS = 2**31 - 2**16
"""Pairs are counted in 32 bits, with room for a chunk past the last."""

_SORTING_BYTES = 21  # For a splat: two keys, two values, its pairs, and its share of digits.
_SUM_SCOPES = {"BY_PIXEL": 0, "BY_SUBGROUP": 1, "BY_TILE": 2}


def _lister(launcher: Launcher) -> type[ScannedPairs | AppendedPairs]:
    return ScannedPairs if launcher.choices["pairs"] == "scan" else AppendedPairs


def _sums_each_pair(launcher: Launcher) -> bool:
    return sums_in_order(launcher.backend, launcher.choices)


def _bytes_per_pair(launcher: Launcher) -> int:
    return _lister(launcher).BYTES_PER_PAIR + SUMS.itemsize * _sums_each_pair(launcher)


def room_for_pairs(needed: int, device: Device, launcher: Launcher) -> int:
    """Return the capacity to take when `needed` pairs did not fit."""
    fitting = device.free_bytes() // _bytes_per_pair(launcher)
    most = min(MAX_PAIRS, device.largest_operand // np.dtype(np.int32).itemsize, fitting)
    if needed > most:
        raise CapacityError(
            f"One view has {needed:,} pairs of a splat and a tile, and there is room for "
            f"{most:,}. Use a lower resolution or fewer splats."
        )
    return min(needed + needed // 2, most)


class Pipeline:
    """Draws `parameters` on a canvas, and takes gradients back, with room for `pairs` pairs."""

    def __init__(self, canvas: Canvas, parameters: Buffer, pairs: int) -> None:
        self.canvas, self.parameters, self.pairs = canvas, parameters, pairs
        self._launcher, memory = canvas.launcher, canvas.memory
        self._splats = splats = parameters.shape[0] * GROUP
        self._records = {"step": canvas.step, "state": canvas.state}
        self.footprints = memory.allocate((splats,), self._launcher.footprint)
        self.lists = _lister(self._launcher)(canvas, self.footprints, pairs)
        self.tile_starts = memory.allocate((canvas.tiles + 1,), np.int32)
        on_gpu = self._launcher.on_gpu
        self._tile_order = memory.allocate((canvas.tiles,), np.int32) if on_gpu else None

    @property
    def bytes_per_splat(self) -> float:
        """Of its buffers, with each splat's share of the room for pairs."""
        own = self._launcher.footprint.itemsize + SUMS.itemsize + _SORTING_BYTES
        if self._launcher.choices["adam"] != "fused":
            own += self.parameters.nbytes // self._splats
        return own + _bytes_per_pair(self._launcher) * self.pairs / self._splats

    @cached_property
    def sums(self) -> Buffer:
        """Zero between steps: the kernel that uses the sums clears them."""
        return self.canvas.memory.upload(np.zeros(self._splats, SUMS))

    @cached_property
    def gradients(self) -> Buffer:
        return self.canvas.memory.allocate(self.parameters.shape, np.float32)

    @cached_property
    def _pair_sums(self) -> Buffer | None:
        wanted = _sums_each_pair(self._launcher)
        return self.canvas.memory.allocate((self.pairs,), SUMS) if wanted else None

    def forward(self) -> list[Work]:
        canvas = self.canvas
        project = over_items(
            self._launcher.kernel(contracts.PROJECT),
            self._splats,
            **self._records,
            parameters=self.parameters,
            footprints=self.footprints,
            depth_keys=self.lists.depths.keys,
            splat_ids=self.lists.depths.values,
        )
        in_halves = self._launcher.choices["forward"] == "f16"
        blend = self._launcher.kernel(contracts.BLEND_FORWARD, HALF_SUMS=in_halves)
        return [
            project,
            *self.lists.work(),
            *self._index_tiles(),
            over_blocks(blend, canvas.tiles, **self._tile_lists(), image=canvas.image),
        ]

    def backward(self) -> list[Launch]:
        """From the canvas's `image_gradient` to `gradients`."""
        return [self._blend_backward(), self._project_backward(gradients=self.gradients)]

    def backward_and_update(self, moments: Buffer, statistics: Buffer) -> list[Launch]:
        """From the canvas's `image_gradient` to new parameters."""
        if self._launcher.choices["adam"] == "fused":
            update = self._project_backward(moments=moments, statistics=statistics)
            return [self._blend_backward(), update]
        adam = self._launcher.kernel(contracts.ADAM)
        tables = {"gradients": self.gradients, "parameters": self.parameters, "moments": moments}
        return [
            self._blend_backward(),
            self._project_backward(gradients=self.gradients, statistics=statistics),
            *(
                over_items(
                    adam,
                    self._splats,
                    **self._records,
                    **tables,
                    first_row=rows.start,
                    end_row=rows.stop,
                )
                for rows in TENSORS.values()
            ),
        ]

    def _index_tiles(self) -> list[Launch]:
        find = over_items(
            self._launcher.kernel(contracts.FIND_TILE_STARTS),
            self.canvas.tiles + 1,
            state=self.canvas.state,
            tile_keys=self.lists.sorted.keys,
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
            "pair_splats": self.lists.sorted.values,
            "tile_starts": self.tile_starts,
            "tile_order": self._tile_order,
            "tiles": self.canvas.tiles,
        }

    def _blend_backward(self) -> Launch:
        form = self._launcher.choices["backward"]
        kernel = self._launcher.kernel(
            contracts.BLEND_BACKWARD,
            **_SUM_SCOPES,
            BACKWARD_SUMS="BY_TILE" if form == "kahan" else f"BY_{form.upper()}",
            KAHAN=form == "kahan",
            SUMS_EACH_PAIR=self._pair_sums is not None,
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
