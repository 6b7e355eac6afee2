"""When passes ran, told by the host's clock."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import wgpu

from fucina.device.buffer import Array
from fucina.device.trace import Interval
from fucina.device.webgpu import native
from fucina.device.webgpu.native import Dispatch, Stamps
from fucina.device.webgpu.queue import Queue

_PAGE_STAMPS = 4096
_PASSES_AT_ONCE = 64
"""Each pass takes some of Metal's command buffers, of which a queue has only so many."""
_NOTHING = "@compute @workgroup_size(1) fn nothing() {}"


class _Page:
    """A query set, filled from its start. Metal has few, so a full one is read and let go."""

    def __init__(self, queue: Queue) -> None:
        self.query_set = queue.device.create_query_set(type="timestamp", count=_PAGE_STAMPS)
        self.used = 0
        self._queue = queue
        self._ticks: Array = np.zeros(0, np.int64)

    def ticks(self) -> Array:
        if len(self._ticks) < self.used:
            queue, usage = self._queue, wgpu.BufferUsage
            queue.synchronize()  # Metal may resolve a query before its pass has ended.
            resolved = queue.new_buffer(8 * self.used, usage.QUERY_RESOLVE | usage.COPY_SRC)
            encoder = queue.encoder()
            encoder.resolve_query_set(self.query_set, 0, self.used, resolved, 0)
            queue.submit(encoder.finish())
            self._ticks = queue.read(resolved, 0, resolved.size).view(np.int64)
        return self._ticks

    def close(self) -> None:
        self.ticks()
        self.query_set = None


class Clock:
    """Dates ticks back from an anchor: a later one, at which the host and the GPU met."""

    def __init__(self, queue: Queue, stamped: bool) -> None:
        self._queue, self._stamped = queue, stamped
        self._page: _Page | None = None
        self._anchor: tuple[int, float] | None = None
        self._idling: list[Dispatch] = []

    def run(self, passes: Sequence[Sequence[Dispatch]]) -> Callable[[], list[Interval]]:
        """Submit passes. The function waits for them, and returns when each ran."""
        if not self._stamped:
            intervals = [self._run_and_wait(dispatches) for dispatches in passes]
            return lambda: intervals
        places = self._submit(passes)
        self._anchor = None

        def dated() -> list[Interval]:
            with self._queue:
                anchor, then = self._anchor = self._anchor or self._meet()
                tick = native.seconds_per_tick(self._queue.device)
                pairs = ((page.ticks()[at : at + 2] - anchor).tolist() for page, at in places)
                return [(then + start * tick, then + end * tick) for start, end in pairs]

        return dated

    def mark(self) -> Callable[[], float]:
        """The function returns when the work asked so far was done."""
        intervals = self.run([self._idle()])
        return lambda: intervals()[0][1]

    def _submit(self, passes: Sequence[Sequence[Dispatch]]) -> list[tuple[_Page, int]]:
        places = []
        for first in range(0, len(passes), _PASSES_AT_ONCE):
            batch, page = passes[first : first + _PASSES_AT_ONCE], self._page
            if page is None or page.used + 2 * len(batch) > _PAGE_STAMPS:
                if page:
                    page.close()
                page = self._page = _Page(self._queue)
            encoder = self._queue.encoder()
            for index, dispatches in enumerate(batch):
                places.append((page, page.used + 2 * index))
                native.compute_pass(encoder, dispatches, Stamps(page.query_set, places[-1][1]))
            self._queue.submit(encoder.finish())
            page.used += 2 * len(batch)
        return places

    def _meet(self) -> tuple[int, float]:
        self._queue.synchronize()
        ((page, at),) = self._submit([self._idle()])
        self._queue.synchronize()
        now = time.perf_counter()
        return int(page.ticks()[at + 1]), now

    def _run_and_wait(self, dispatches: Sequence[Dispatch]) -> Interval:
        commands = self._queue.encode(dispatches)
        self._queue.synchronize()
        start = time.perf_counter()
        self._queue.submit(commands)
        self._queue.synchronize()
        return start, time.perf_counter()

    def _idle(self) -> list[Dispatch]:
        """Metal stamps no pass that is empty."""
        if not self._idling:
            device: Any = self._queue.device
            layout = device.create_bind_group_layout(entries=[])
            pipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": native.shader_module(device, _NOTHING)},
            )
            bind_group = device.create_bind_group(layout=layout, entries=[])
            self._idling = [Dispatch(pipeline, bind_group, (1, 1, 1))]
        return self._idling
