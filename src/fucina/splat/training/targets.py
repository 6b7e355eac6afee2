"""The photographs on the device: 8 bits a channel, in a pool of bounded size."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fucina.device import Device
from fucina.device.buffer import Array, Shape
from fucina.device.host import available_memory, usable_cores
from fucina.splat.camera import Camera
from fucina.splat.kernels.canvas import planes_for
from fucina.splat.kernels.variants import TARGET_UPLOAD
from fucina.splat.scenes import View
from fucina.splat.scenes.images import read_pixels

POOL_BYTES = 4 << 30


def read_views(views: Sequence[View], cameras: Sequence[Camera]) -> Iterator[Array]:
    """Yield each view's pixels at the size of its camera, decoding a few side by side."""
    if not views:
        return
    threads = usable_cores()
    widths, heights = [c.width for c in cameras], [c.height for c in cameras]
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(views), 4 * threads):
            batch = slice(first, first + 4 * threads)
            yield from pool.map(read_pixels, views[batch], widths[batch], heights[batch])


def largest_sides(views: Sequence[View]) -> tuple[int, int]:
    return max(view.camera.width for view in views), max(view.camera.height for view in views)


class TargetPool:
    """Holds as many views as fit. When it is full, the one used longest ago makes way.

    Unless it is `resident`, the pool is the host's, and the device has room for one view.
    """

    def __init__(
        self,
        device: Device,
        views: Sequence[View],
        resident: bool = True,
        nbytes: int | None = None,
    ) -> None:
        planes = planes_for(*largest_sides(views))
        nbytes = nbytes or min(
            POOL_BYTES, (device.free_bytes() if resident else available_memory()) // 4
        )
        self.slots = int(np.clip(nbytes // np.prod(planes), 1, len(views)))
        self.holds_all, self.resident = self.slots == len(views), resident
        self.buffer = device.allocate((self.slots if resident else 1, *planes), np.uint8)
        self._on_host: dict[int, Array] = {}
        self._device, self._views = device, views
        self._shrink = 1
        self._slot_of: OrderedDict[int, int] = OrderedDict()

    def fetch(self, wanted: Sequence[int], shrink: int) -> list[int]:
        """Return the slots of views, shrunk by a factor. They must all fit at once."""
        if shrink != self._shrink:
            self._shrink = shrink
            self._slot_of.clear()
        for index in wanted:
            if index in self._slot_of:
                self._slot_of.move_to_end(index)
        missing = [index for index in dict.fromkeys(wanted) if index not in self._slot_of]
        views = [self._views[index] for index in missing]
        pictures = read_views(views, [view.camera.shrunk(shrink) for view in views])
        for index, pixels in zip(missing, pictures, strict=True):
            is_full = len(self._slot_of) == self.slots
            slot = self._slot_of.popitem(last=False)[1] if is_full else len(self._slot_of)
            planes = as_planes(pixels, self.buffer.shape[1:])[None]
            if self.resident:
                self._device.write(self.buffer[slot : slot + 1], planes)
            else:
                self._on_host[slot] = planes
            self._slot_of[index] = slot
        return [self._slot_of[index] for index in wanted]

    def upload(self, slot: int) -> None:
        """Put a view of the host's pool in the device's one slot."""
        with self._device.section(TARGET_UPLOAD):
            self._device.write(self.buffer, self._on_host[slot])


def as_planes(pixels: Array, shape: Shape) -> Array:
    """Turn [height, width, channels] into planes of `shape`, padded with zeros."""
    planes = np.zeros(shape, pixels.dtype)
    height, width, channels = pixels.shape
    planes[:channels, :height, :width] = pixels.transpose(2, 0, 1)
    return planes
