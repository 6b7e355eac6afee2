"""The photographs on the device: 8 bits a channel, in a pool of bounded size."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from fucina.device import Device
from fucina.device.buffer import Array, Shape
from fucina.device.host import available_memory
from fucina.splat.kernels.canvas import as_planes, planes_for
from fucina.splat.kernels.variants import TARGET_UPLOAD
from fucina.splat.scenes import View, largest_sides
from fucina.splat.scenes.images import read_mask, read_pixels, reader_threads

POOL_BYTES = 4 << 30
_MOST_AHEAD = 32


class TargetPool:
    """Holds as many views as fit in `nbytes`. If not all do, a share is for those read ahead.

    An epoch shows each view once, so when the pool is full, the view used last makes way.
    Unless it is `resident`, the pool is the host's, and the device has room for one view.
    """

    def __init__(
        self,
        device: Device,
        views: Sequence[View],
        resident: bool = True,
        nbytes: int | None = None,
    ) -> None:
        _, rows, pitch = planes = planes_for(*largest_sides(views))
        masked = any(view.mask for view in views)
        if nbytes is None:
            nbytes = min(POOL_BYTES, (device.free_bytes() if resident else available_memory()) // 4)
        if resident:
            nbytes = min(nbytes, device.largest_operand)
        view_bytes = (4 + masked) * rows * pitch  # A mask is a fifth plane.
        fitting = int(np.clip(nbytes // view_bytes, 1, len(views)))
        self.holds_all, self.resident = fitting == len(views), resident
        self.ahead = 0 if self.holds_all else min(fitting // 4, _MOST_AHEAD)
        """How many views may be read ahead."""
        self.slots = fitting - self.ahead
        on_device = self.slots if resident else 1
        self.buffer = device.allocate((on_device, *planes), np.uint8)
        self.masks = device.allocate((on_device, rows, pitch), np.uint8) if masked else None
        self._on_host: dict[int, Array] = {}
        self._device, self._views = device, views
        self._shrink = 1
        self._slot_of: dict[int, int] = {}  # In the order of their latest use.
        self._threads = reader_threads()
        self._readers = ThreadPoolExecutor(self._threads, "fucina-photographs")
        self._reading: dict[tuple[int, int], Future[Array]] = {}

    def fetch(self, wanted: Sequence[int], shrink: int) -> list[int]:
        """Return the slots of views, shrunk by a factor. They must all fit at once."""
        if shrink != self._shrink:
            self._shrink = shrink
            self._slot_of.clear()
        held = {index: self._slot_of.pop(index) for index in wanted if index in self._slot_of}
        missing = [index for index in dict.fromkeys(wanted) if index not in held]
        for place, index in enumerate(missing):
            for later in missing[place : place + 2 * self._threads]:
                self._start_reading(later, shrink)
            used = len(self._slot_of) + len(held)
            held[index] = self._slot_of.popitem()[1] if used == self.slots else used
            planes = self._reading.pop((index, shrink)).result()
            if self.resident:
                self._write(held[index], planes)
            else:
                self._on_host[held[index]] = planes
        self._slot_of |= held
        return [held[index] for index in wanted]

    def read_ahead(self, upcoming: Sequence[tuple[int, int]]) -> None:
        """Have other threads decode these views, each with its factor, and forget any others."""
        for stale in self._reading.keys() - set(upcoming):
            self._reading.pop(stale).cancel()
        for index, shrink in upcoming:
            if shrink != self._shrink or index not in self._slot_of:
                self._start_reading(index, shrink)

    def upload(self, slot: int) -> None:
        """Put a view of the host's pool in the device's one slot."""
        with self._device.section(TARGET_UPLOAD):
            self._write(0, self._on_host[slot])

    def _start_reading(self, index: int, shrink: int) -> None:
        if (index, shrink) not in self._reading:
            shape = (4 + (self.masks is not None), *self.buffer.shape[2:])
            reading = self._readers.submit(_read_planes, self._views[index], shrink, shape)
            self._reading[index, shrink] = reading

    def _write(self, slot: int, planes: Array) -> None:
        self._device.write(self.buffer[slot : slot + 1], planes[None, :4])
        if self.masks is not None:
            self._device.write(self.masks[slot : slot + 1], planes[4:])


def _read_planes(view: View, shrink: int, shape: Shape) -> Array:
    """A fifth plane is the mask."""
    view = view.shrunk(shrink)
    planes = as_planes(read_pixels(view), shape)
    if len(planes) > 4:
        planes[4, : view.camera.height, : view.camera.width] = read_mask(view)
    return planes
