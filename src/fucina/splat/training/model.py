"""The splats in training, with their optimiser's state, on a device."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fucina.device import Buffer, Device, Launch
from fucina.device.buffer import Array, ceil_div
from fucina.errors import CapacityError
from fucina.splat.kernels import contracts, layout
from fucina.splat.kernels.canvas import Canvas
from fucina.splat.kernels.launcher import over_items
from fucina.splat.kernels.layout import GROUP
from fucina.splat.kernels.variants import HOST_DECAY
from fucina.splat.splats import Splats
from fucina.splat.training.refinement import Survey, faded_logits


class Tables(NamedTuple):
    """All that training knows of each splat, on the host: [splats, rows] each."""

    parameters: Array
    moments: Array
    statistics: Array

    @classmethod
    def untrained(cls, splats: Splats) -> "Tables":
        zeros = (np.zeros((len(splats), rows), np.float32) for rows in ROWS[1:])
        return cls(layout.to_table(splats), *zeros)

    def splats(self) -> Splats:
        return layout.from_table(self.parameters)


ROWS = (layout.PARAMETER_ROWS, layout.MOMENT_ROWS, layout.STATISTICS_ROWS)

_HEADROOM = 3  # New buffers have room for a third more splats.
_TABLE_BYTES = 4 * sum(ROWS)
_WORKING_BYTES = 4 * (sum(ROWS[:2]) + 5)  # The spare tables, and refinement's columns.


class Held(NamedTuple):
    """`Tables` on a device, in its layout, for any number of models to start from."""

    splats: int
    buffers: tuple[Buffer, ...]

    @classmethod
    def of(cls, device: Device, tables: Tables) -> "Held":
        return cls(
            len(tables.parameters), tuple(device.upload(layout.to_groups(t)) for t in tables)
        )


class Model:
    """When the splats outgrow their buffers, `parameters` and its siblings are new ones."""

    def __init__(self, device: Device, canvas: Canvas, tables: Tables | Held) -> None:
        self._device, self._canvas = device, canvas
        self._host_decay = canvas.launcher.choices["decay"] == "host"
        self._set_count(tables.splats if isinstance(tables, Held) else len(tables.parameters))
        self._allocate()
        if isinstance(tables, Held):
            self.restore(tables)
        else:
            for buffer, table in zip(self._buffers, tables, strict=True):
                device.write(self._in_use(buffer), layout.to_groups(table))
        self._record()

    def restore(self, held: Held) -> None:
        """Go back to the splats that it started from."""
        self._set_count(held.splats)
        for buffer, source in zip(self._buffers, held.buffers, strict=True):
            self._device.copy(self._in_use(buffer), source)

    @property
    def capacity(self) -> int:
        """The splats that fit in its present buffers."""
        return self.parameters.shape[0] * GROUP

    @property
    def most_splats(self) -> int:
        """The splats whose largest table a kernel of this device can be given."""
        return self._device.largest_operand // (4 * max(ROWS) * GROUP) * GROUP

    def bytes_to_grow(self, splats: int, others_per_place: float) -> int:
        """Return the memory that so many splats need beyond today's, with the buffers of others.

        The old tables stay until the new ones are filled; all else is freed first.
        """
        places = splats + splats // _HEADROOM
        per_place = _TABLE_BYTES + _WORKING_BYTES + others_per_place
        return round((places - self.capacity) * per_place) + self.capacity * _TABLE_BYTES

    def tables(self) -> Tables:
        return Tables(*(self._read(buffer) for buffer in self._buffers))

    def grouped(self) -> list[Array]:
        """Return the tables in the device's layout, with zeros past the last splat."""
        tables = [self._device.read(self._in_use(buffer)) for buffer in self._buffers]
        for table in tables:
            table[-1, :, (self.count - 1) % GROUP + 1 :] = 0
        return tables

    def splats(self) -> Splats:
        splats = layout.from_table(self._read(self.parameters))
        return replace(splats, antialiased=self._canvas.launcher.antialias)

    def survey(self) -> Survey:
        self._survey.replay()
        return Survey(*(self._device.read(column[: self.count]) for column in self._columns))

    def resample(self, parents: Array, opacity_decay: float) -> None:
        """Replace the splats as `choose_parents` says, fade them, and clear their statistics.

        A `survey` comes first.
        """
        fading = np.array([opacity_decay], np.float32)
        if self._host_decay:
            with self._device.section(HOST_DECAY):
                logits = self._device.read(self._fading[: self.count])
                fading = faded_logits(logits, parents, opacity_decay)
        old = [self._in_use(self.parameters), self._in_use(self.moments)]
        self._set_count(len(parents))
        if self.count > self.capacity:
            del self._resample, self._spares  # Frees them before larger ones are taken.
            self._allocate()
            self._record()
        for spare, source in zip(self._spares, old, strict=True):
            self._device.copy(spare[: source.shape[0]], source)
        self._device.write(self._parents[: self.count], parents)
        self._device.write(self._fading[: len(fading)], fading)
        self._resample.replay()

    def launches(self) -> list[Launch]:
        return [*self._survey.launches, *self._resample.launches]

    def _set_count(self, count: int) -> None:
        self.count = count
        self._device.write(self._canvas.count("splats"), np.array([count], np.int32))

    def _in_use(self, buffer: Buffer) -> Buffer:
        return buffer[: ceil_div(self.count, GROUP)]

    def _read(self, buffer: Buffer) -> Array:
        return layout.from_groups(self._device.read(self._in_use(buffer)), self.count)

    def _allocate(self) -> None:
        if self.count > self.most_splats:
            raise CapacityError(
                f"{self._device.name} can train {self.most_splats:,} splats, not {self.count:,}."
            )
        groups = ceil_div(min(self.count + self.count // _HEADROOM, self.most_splats), GROUP)
        self._buffers = [self._device.allocate((groups, rows, GROUP), np.float32) for rows in ROWS]
        self.parameters, self.moments, self.statistics = self._buffers

    def _record(self) -> None:
        device, launcher, capacity = self._device, self._canvas.launcher, self.capacity
        self._spares = [device.allocate(b.shape, b.dtype) for b in (self.parameters, self.moments)]
        self._columns = [device.allocate((capacity,), np.float32) for _ in Survey._fields]
        self._parents = device.allocate((capacity,), np.int32)
        # With host decay, the logits on their way out and back; else the decay alone.
        self._fading = device.allocate((capacity if self._host_decay else 1,), np.float32)
        common = {
            "state": self._canvas.state,
            "parameters": self.parameters,
            "statistics": self.statistics,
            "logits": self._fading if self._host_decay else None,
        }
        columns = dict(zip(Survey._fields, self._columns, strict=True))
        survey = over_items(launcher.kernel(contracts.SURVEY), capacity, **common, **columns)
        resample = over_items(
            launcher.kernel(contracts.RESAMPLE),
            capacity,
            **common,
            moments=self.moments,
            old_parameters=self._spares[0],
            old_moments=self._spares[1],
            parents=self._parents,
            opacity_decay=None if self._host_decay else self._fading,
        )
        self._survey, self._resample = (
            launcher.choices.record(device, [launch]) for launch in (survey, resample)
        )
