"""Launches recorded as a CUDA graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from fucina.device.base import Program
from fucina.device.cuda.clock import Clock, Event, seconds_between
from fucina.device.cuda.driver import Stream, checked
from fucina.device.kernel import Launch
from fucina.device.trace import Interval, Later

_PROGRAMMATIC_PORT = 1  # CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC


@dataclass(frozen=True)
class Node:
    launch: Launch
    function: Any
    blocks: tuple[int, int, int]
    starts_early: bool
    """Whether it overlaps the end of the launch before it; see `kernel.h`."""


class _TimedGraph:
    """Events between the launches keep them from overlapping, and add microseconds to each."""

    def __init__(self, stream: Stream, nodes: Sequence[Node]) -> None:
        self.events = [Event(stream) for _ in range(len(nodes) + 1)]
        first, *ends = (event.handle for event in self.events)
        steps = [step for pair in zip(nodes, ends, strict=True) for step in pair]
        with stream:
            self.graph = _instantiate([first, *steps])
        stream.context.release_with(self, cu.cuGraphExecDestroy, self.graph)


class CudaProgram(Program):
    def __init__(self, stream: Stream, clock: Clock, nodes: Sequence[Node]) -> None:
        super().__init__([node.launch for node in nodes])
        self._stream, self._clock, self._nodes = stream, clock, nodes
        self._idle_timers: list[_TimedGraph] = []
        with stream:
            self._graph = _instantiate(nodes)
        stream.context.release_with(self, cu.cuGraphExecDestroy, self._graph)

    def replay(self) -> None:
        with self._stream as stream:
            checked(cu.cuGraphLaunch(self._graph, stream))

    def time(self, repeats: int = 1) -> float:
        with self._stream as stream, _events(2) as (start, end):
            checked(cu.cuEventRecord(start, stream))
            for _ in range(repeats):
                checked(cu.cuGraphLaunch(self._graph, stream))
            checked(cu.cuEventRecord(end, stream))
            checked(cu.cuStreamSynchronize(stream))
            return seconds_between(start, end) / repeats

    def time_launches(self) -> list[float]:
        return [end - start for start, end in self.replay_timed()()]

    def replay_timed(self) -> Later:
        """Each replay that has not been read yet has a graph, and so events, of its own."""
        idle = self._idle_timers
        timer = idle.pop() if idle else _TimedGraph(self._stream, self._nodes)
        mark = self._clock.mark()
        with self._stream as stream:
            checked(cu.cuGraphLaunch(timer.graph, stream))

        @cache
        def intervals() -> list[Interval]:
            with self._stream as stream:
                checked(cu.cuStreamSynchronize(stream))
                start = self._clock.date(mark)
                times = [start + seconds_between(mark.handle, e.handle) for e in timer.events]
            idle.append(timer)
            return list(pairwise(times))

        return intervals


def _instantiate(steps: Sequence[Node | Any]) -> Any:
    """Return an executable graph that runs kernels and records events, one after the other."""
    graph = checked(cu.cuGraphCreate(0))
    try:
        handles = [
            _add_kernel(graph, step)
            if isinstance(step, Node)
            else checked(cu.cuGraphAddEventRecordNode(graph, None, 0, step))
            for step in steps
        ]
        for (earlier, later), (source, target) in zip(
            pairwise(steps), pairwise(handles), strict=True
        ):
            edge = cu.CUgraphEdgeData()
            if isinstance(earlier, Node) and isinstance(later, Node) and later.starts_early:
                edge.from_port = _PROGRAMMATIC_PORT
                edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            checked(cu.cuGraphAddDependencies(graph, [source], [target], [edge], 1))
        return checked(cu.cuGraphInstantiate(graph, 0))
    finally:
        cu.cuGraphDestroy(graph)


def _add_kernel(graph: Any, node: Node) -> Any:
    operands = np.frombuffer(node.launch.pack(), np.uint8)
    arguments = np.array([operands.ctypes.data], np.uintp)  # The driver copies them.
    parameters = cu.CUDA_KERNEL_NODE_PARAMS()
    parameters.func = node.function
    parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = node.blocks
    parameters.blockDimX = node.launch.grid.threads
    parameters.blockDimY = parameters.blockDimZ = 1
    parameters.sharedMemBytes = node.launch.grid.shared_bytes
    parameters.kernelParams = arguments.ctypes.data
    return checked(cu.cuGraphAddKernelNode(graph, None, 0, parameters))


@contextmanager
def _events(count: int) -> Iterator[list[Any]]:
    events = [checked(cu.cuEventCreate(0)) for _ in range(count)]
    try:
        yield events
    finally:
        for event in events:
            cu.cuEventDestroy(event)
