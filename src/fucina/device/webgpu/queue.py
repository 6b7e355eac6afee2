"""A device's one queue, on which copies and dispatches run in the order they are asked."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import wgpu

from fucina.device.buffer import Array, round_up
from fucina.device.webgpu import native
from fucina.errors import CapacityError, DeviceError
from fucina.sizes import format_bytes

WORD = 4
"""Copies start and end on multiples of this many bytes."""
TRANSFER_BYTES = 32 << 20
"""The most that one copy to or from the host carries."""
_MOST_IN_FLIGHT = 32

_USAGE = wgpu.BufferUsage


class Queue:
    """Use it in a `with`, which keeps other threads out, and turns `wgpu`'s errors into ours."""

    def __init__(self, device: Any, capacity: int) -> None:
        self.device = device
        self.capacity = capacity
        """The bytes that all buffers together may have."""
        self.promised: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        """The bytes that each reserved allocation has yet to take."""
        self.moves = 0
        """Counts the times that memory has moved to another buffer. Bindings are then stale."""
        self._sizes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self._in_flight: deque[int] = deque()
        self._unsent_bytes = 0
        self._idle_staging: defaultdict[int, list[Any]] = defaultdict(list)

    def __enter__(self) -> "Queue":
        self._lock.acquire()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lock.release()
        if isinstance(error, wgpu.GPUError):
            raise DeviceError(f"wgpu failed: {error.message.strip()}") from error

    @property
    def allocated(self) -> int:
        return sum(self._sizes.values())

    @property
    def spare(self) -> int:
        """The bytes that would be left if all that is reserved were committed."""
        return self.capacity - self.allocated - sum(self.promised.values())

    def new_buffer(self, nbytes: int, usage: int = _USAGE.STORAGE | _USAGE.COPY_SRC) -> Any:
        """It starts as zeros."""
        try:
            buffer = self.device.create_buffer(size=nbytes, usage=usage | _USAGE.COPY_DST)
        except wgpu.GPUError as error:
            if "memory" not in error.message.lower():
                raise
            raise CapacityError(
                f"Could not allocate {format_bytes(nbytes)} of GPU memory, beside the "
                f"{format_bytes(self.allocated)} in use."
            ) from error
        self._sizes[buffer] = nbytes
        return buffer

    def destroy(self, buffer: Any) -> None:
        """Free it now, though programs that are not replayed still refer to it."""
        buffer.destroy()
        del self._sizes[buffer]
        self.synchronize()

    def encoder(self) -> Any:
        return self.device.create_command_encoder()

    def encode(self, dispatches: Sequence[native.Dispatch]) -> Any:
        """Return commands, to be submitted once, that run them in one pass."""
        native.compute_pass(encoder := self.encoder(), dispatches, None)
        return encoder.finish()

    def submit(self, commands: Any) -> int:
        """The host gets only so far ahead: each submission holds memory until it has run."""
        self._in_flight.append(submission := native.submit(self.device, commands))
        self._unsent_bytes = 0
        if len(self._in_flight) > _MOST_IN_FLIGHT:
            native.wait(self.device, self._in_flight.popleft())
        return submission

    def synchronize(self) -> None:
        if self._unsent_bytes:
            self.submit(self.encoder().finish())
        if self._in_flight:
            native.wait(self.device, self._in_flight[-1])
            self._in_flight.clear()

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        """Copy whole words. They travel with the next submission."""
        for start in range(0, len(data), TRANSFER_BYTES):
            part = data[start : start + TRANSFER_BYTES]
            self.device.queue.write_buffer(buffer, offset + start, part)
            self._unsent_bytes += len(part)
            if self._unsent_bytes >= TRANSFER_BYTES:
                self.synchronize()

    def copy(self, target: Any, to: int, source: Any, start: int, nbytes: int) -> None:
        """Copy whole words. WebGPU copies only between buffers, so one may pass through another."""
        encoder = self.encoder()
        if target is source:
            between = self.new_buffer(min(nbytes, TRANSFER_BYTES))
            for done in range(0, nbytes, between.size):
                size = min(between.size, nbytes - done)
                encoder.copy_buffer_to_buffer(source, start + done, between, 0, size)
                encoder.copy_buffer_to_buffer(between, 0, target, to + done, size)
        else:
            encoder.copy_buffer_to_buffer(source, start, target, to, nbytes)
        self.submit(encoder.finish())

    def request(self, buffer: Any, offset: int, target: Array) -> Callable[[], None]:
        """Ask for up to `TRANSFER_BYTES`. The function waits for them, and fills `target`."""
        skipped = offset % WORD
        nbytes = round_up(skipped + len(target), WORD)
        size = max(1 << (nbytes - 1).bit_length(), 4096)
        idle = self._idle_staging[size]
        staging = idle.pop() if idle else self.new_buffer(size, _USAGE.MAP_READ)
        encoder = self.encoder()
        encoder.copy_buffer_to_buffer(buffer, offset - skipped, staging, 0, nbytes)
        submission = self.submit(encoder.finish())

        @cache
        def collect() -> None:
            with self:
                native.read_staged(self.device, staging, submission, skipped, target)
                idle.append(staging)

        return collect

    def read(self, buffer: Any, offset: int, nbytes: int) -> Array:
        self.request(buffer, offset, data := np.empty(nbytes, np.uint8))()
        return data
