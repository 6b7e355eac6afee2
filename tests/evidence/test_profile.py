import json
import subprocess
import sys
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from fucina.evidence import contention
from fucina.evidence.profile import perfetto_trace, profile
from tests.evidence.model import LIMITS, Planted, PlantedRun, Scripted


def shares(result):
    return {row.name: row.share for row in result.rows}


def test_shares_add_up_and_each_kernel_meets_its_limit(clock, monkeypatch):
    virtual = clock()

    def advance(run):
        virtual.spend(0.001)
        with run._device.section("planning"):
            virtual.spend(0.002)
            run._program.replay()

    monkeypatch.setattr(PlantedRun, "advance", advance)
    times = {"near": {None: 0.006}, "far": {None: 0.039}, "cached": {None: 0.002}}
    workload = Planted(virtual, [], times)
    result, _ = profile(workload, workload.defaults, LIMITS, seconds=1)
    expected = {
        "far": 0.78,
        "near": 0.12,
        "cached": 0.04,
        "planning": 0.04,
        "host": 0.02,
        "idle": 0,
    }
    assert shares(result) == pytest.approx(expected, abs=1e-9)
    rows = {row.name: row for row in result.rows}
    assert [rows[name].bound for name in times] == ["memory", "neither", "cache"]
    assert (rows["near"].of_memory, rows["near"].calls) == (pytest.approx(5 / 6), 1)
    assert result.overhead.value == pytest.approx(0, abs=1e-9)
    assert workload.device.trace is None


def test_host_work_that_overlaps_the_device_has_no_share(clock, monkeypatch):
    """A replay returns at once here. The device starts 1 ms later, and works for 10 ms."""
    virtual, device_free = clock(), [0.0]

    def replay_timed(program):
        start = virtual.now + 0.001
        device_free[0] = start + 0.010
        return lambda: [(start, start + 0.010)]

    def advance(run):
        run._program.replay()
        with run._device.section("upload"):
            virtual.spend(0.005)

    monkeypatch.setattr(Scripted, "replay_timed", replay_timed)
    monkeypatch.setattr(Scripted, "replay", replay_timed)
    monkeypatch.setattr(PlantedRun, "advance", advance)
    workload = Planted(virtual, [], {"blend": {None: 0}})
    # Waking up takes 2 ms.
    workload.device.synchronize = lambda: virtual.spend(
        max(device_free[0] + 0.002 - virtual.now, 0)
    )
    result, _ = profile(workload, workload.defaults, LIMITS, seconds=1)
    expected = {"blend": 10 / 13, "idle": 2 / 13, "upload": 1 / 13, "host": 0}
    assert shares(result) == pytest.approx(expected, abs=1e-9)
    assert result.rows[2].hidden_seconds == pytest.approx(0.004)


def test_it_reports_its_own_overhead(clock, monkeypatch):
    virtual, timed = clock(), Scripted.replay_timed
    monkeypatch.setattr(Scripted, "replay_timed", lambda p: (virtual.spend(0.002), timed(p))[1])
    workload = Planted(virtual, [], {"blend": {None: 0.020}})
    result, _ = profile(workload, workload.defaults, LIMITS, seconds=1)
    assert result.overhead.value == pytest.approx(0.1)


def test_the_trace_has_a_track_for_each_side(clock):
    workload = Planted(clock(noise=0.1), [], {"sort": {None: 0.001}, "blend": {None: 0.002}})
    result, spans = profile(workload, workload.defaults, LIMITS, seconds=0.1)
    events = json.loads(perfetto_trace(spans, "virtual"))["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == ["Host", "virtual"]
    kernels = [event for event in events if event["ph"] == "X" and event["tid"] == 2]
    assert [event["name"] for event in kernels] == ["sort", "blend"] * result.rounds
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(kernels))
    assert sum(e["dur"] for e in kernels) / 1e6 == pytest.approx(result.seconds * result.rounds)


def test_a_busy_neighbour_is_seen(one_thread):
    spin = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            with contention.watch(one_thread) as found:
                time.sleep(0.5)
        finally:
            neighbour.kill()
    assert found.contended
    assert "cores busy" in found.notes[0]


def test_its_own_work_is_not_taken_for_a_neighbours(one_thread, monkeypatch):
    def only_this_process(percpu):
        times = {"user": time.process_time(), "idle": time.monotonic()}
        return [SimpleNamespace(_asdict=lambda: times)]

    monkeypatch.setattr(contention.psutil, "cpu_times", only_this_process)
    monkeypatch.setattr(contention, "_cores", lambda: {0})
    with contention.watch(one_thread) as found:
        end = time.process_time() + 0.3
        while time.process_time() < end:
            pass
    assert (found.contended, found.notes) == (False, [])


@pytest.mark.parametrize(
    ("loads", "contended", "note"),
    [([0, 2], False, ""), ([0, 60], True, "60% busy"), ([], False, "unknown")],
)
def test_a_gpu_that_others_use(monkeypatch, loads, contended, note):
    nvml = pytest.importorskip("pynvml")

    def rates(handle):
        assert handle == "0000:3B:00.0"
        if not loads:  # As on one slice of a GPU.
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=loads.pop(0))

    for name, answer in {"Init": bool, "Shutdown": bool, "DeviceGetHandleByPciBusId": str}.items():
        monkeypatch.setattr(nvml, f"nvml{name}", answer)
    monkeypatch.setattr(nvml, "nvmlDeviceGetUtilizationRates", rates)
    monkeypatch.setattr(contention, "time", SimpleNamespace(**vars(time) | {"sleep": bool}))
    monkeypatch.setattr(contention, "_seconds_of_others", lambda: 0)
    gpu = SimpleNamespace(
        backend="cuda", on_host=False, bus_id=lambda: "0000:3B:00.0", synchronize=bool
    )
    with contention.watch(gpu) as found:
        pass
    assert found.contended == contended
    assert note in "".join(found.notes)
    assert bool(found.notes) == bool(note)
