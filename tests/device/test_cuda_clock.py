"""The timers of a GPU's profile: on a stand-in for the driver, and on a GPU if there is one."""

import time
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from fucina.device.trace import Trace
from fucina.evidence import limits

cu = pytest.importorskip("cuda.bindings.driver")
OK = cu.CUresult.CUDA_SUCCESS


class Timeline:
    """A stream that runs behind the host. A graph starts 1 ms after it can."""

    def __init__(self):
        self.host = self.gpu = 5000.0
        self.happens, self._handles = {}, count()
        self.context = SimpleNamespace(release_with=lambda *_: None)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def answers(self):
        return {
            "cuEventCreate": lambda flags: (OK, next(self._handles)),
            "cuEventRecord": lambda event, stream: self.run([event], latency=0),
            "cuGraphLaunch": lambda steps, stream: self.run(steps, latency=0.001),
            "cuStreamSynchronize": lambda stream: self.wait(self.gpu),
            "cuEventSynchronize": lambda event: self.wait(self.happens[event]),
            "cuEventElapsedTime": self.elapsed,
        }

    def run(self, steps, latency):
        self.gpu = max(self.gpu, self.host) + latency
        for step in steps:
            if isinstance(step, int):
                self.happens[step] = self.gpu
            else:
                self.gpu += step.launch
        return (OK,)

    def wait(self, moment):
        self.host = max(self.host, moment)
        return (OK,)

    def elapsed(self, start, end):
        if max(self.happens[start], self.happens[end]) > self.host:
            return cu.CUresult.CUDA_ERROR_NOT_READY, None
        return OK, np.float32(1e3 * (self.happens[end] - self.happens[start]))


def test_replays_are_timed_without_a_wait_and_dated_by_the_hosts_clock(monkeypatch):
    from fucina.device.cuda import clock, program

    stream = Timeline()
    for name, answer in stream.answers().items():
        monkeypatch.setattr(cu, name, answer)
    monkeypatch.setattr(time, "perf_counter", lambda: stream.host)
    monkeypatch.setattr(program, "_instantiate", list)
    nodes = [SimpleNamespace(launch=seconds) for seconds in (0.002, 3e-6)]
    recorded = program.CudaProgram(stream, clock.Clock(stream), nodes)

    for _ in range(2):  # An hour later, microseconds still count, and the events are used again.
        start = stream.host
        first, second = recorded.replay_timed(), recorded.replay_timed()
        assert stream.host == start
        intervals = np.array([*first(), *second()]) - start
        expected = [(1000, 3000), (3000, 3003), (4003, 6003), (6003, 6006)]
        np.testing.assert_allclose(intervals * 1e6, expected, atol=0.01)
        stream.host += 3600
    assert recorded.time_launches() == pytest.approx([0.002, 3e-6], abs=1e-8)
    assert len(recorded._idle_timers) == 2


def test_a_trace_of_a_real_gpu_lies_within_the_hosts_time(cuda, monkeypatch):
    monkeypatch.setattr(cuda, "trace", Trace(on=True))
    products = cuda.allocate((1024,), np.uint32)
    program = cuda.record([limits.multiply_ones(cuda, "f32", 256, products)] * 2)
    start = time.perf_counter()
    program.replay()
    cuda.read(products)
    end = time.perf_counter()
    spans = [span for span in cuda.trace.take() if span.kind in ("kernel", "copy")]
    assert [span.name for span in spans] == ["multiply_ones", "multiply_ones", "download"]
    assert start < spans[0].start < spans[1].end < end
    assert cuda.driver.startswith("CUDA ")
    assert cuda.bus_id().count(":") == 2
