import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from fucina.device import Contract, Kernel, open_device
from fucina.device.cpu import CCompiler, CpuDevice
from fucina.errors import CapacityError, DeviceError, InputError
from fucina.evidence.harness import Harness
from tests.device.probes import CONVERT, ROTATE


def rotation(device, size, rounds):
    values = device.upload(np.arange(size, dtype=np.int32))
    spare = device.allocate((size,), np.int32)
    return device.record([ROTATE.bind(values=values, spare=spare, rounds=rounds)] * 2), values


def rotated(size, rounds):
    return (np.roll(np.arange(size), rounds * (size // 2)) + rounds).tolist()


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("size", [1, 5, 1001])
def test_every_task_runs_once_and_barriers_order_the_phases(threads, size):
    with CpuDevice(threads) as device:
        program, values = rotation(device, size, 25)
        program.replay()
        time.sleep(0.01)  # The threads go to sleep.
        assert len(program.time_launches()) == 2
        assert device.read(values).tolist() == rotated(size, 100)


def test_python_threads_can_share_a_device(cpu):
    def work(size):
        program, values = rotation(cpu, size, 3)
        program.time(50)
        return cpu.read(values).tolist() == rotated(size, 300)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100, 108)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' states from /proc")
def test_idle_threads_sleep_and_closing_ends_them():
    def native_threads():
        return {thread.id for thread in psutil.Process().threads()}

    def soon(condition):
        return any(condition() or time.sleep(0.05) for _ in range(200))

    CpuDevice(1).close()
    before = native_threads() | {threading.get_native_id()}
    with CpuDevice(4) as device:
        workers = native_threads() - before
        program, _ = rotation(device, 10, 1)
        program.replay()
        assert len(workers) == 3
        assert soon(lambda: {psutil.Process(each).status() for each in workers} == {"sleeping"})
    assert soon(lambda: not native_threads() & workers)
    with pytest.raises(DeviceError, match="closed"):
        program.replay()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_threads_of_its_own(cpu):
    program, values = rotation(cpu, 100, 1)
    if (child := os.fork()) == 0:
        program.replay()
        os._exit(cpu.read(values).tolist() != rotated(100, 2))
    assert psutil.Process(child).wait(30) == 0
    assert cpu.read(values).tolist() == rotated(100, 0)


@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_conversions_are_exact_and_exp_is_close(request, name):
    device = request.getfixturevalue(name)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = halves[np.isfinite(halves)].astype(np.float32)
    ties = (finite[:-1] + finite[1:]) / 2
    edges = [65519.99, 65520, -1e9, np.inf, -np.inf, np.nan, 2**-25, 1e-45]
    floats = np.concatenate([edges, ties, np.nextafter(ties, 0), np.nextafter(ties, 9)], dtype="f4")
    halves, floats = np.resize(halves, 3 * 2**16), np.resize(floats, 3 * 2**16)
    harness = Harness(device)
    types = {"widened": "f4", "narrowed": "f2", "exponentials": "f4"}
    outputs = {name: harness.allocate(floats.shape, dtype) for name, dtype in types.items()}

    inputs = {"halves": harness.upload(halves), "floats": harness.upload(floats)}
    harness.run(CONVERT.bind(**inputs, **outputs))

    widened, narrowed, exponentials = map(device.read, outputs.values())
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(widened, halves.astype(np.float32))
        np.testing.assert_array_equal(narrowed, floats.astype(np.float16))
    expected = np.where(floats < -87, 0, np.exp(np.minimum(floats, 88).astype(np.float64)))
    np.testing.assert_allclose(exponentials, expected, rtol=3 * 2**-23)


def test_a_missing_compiler_is_named_with_its_mend(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(DeviceError, match=r"C compiler, and found none.*pip install .*ziglang"):
        open_device("cpu")
    monkeypatch.setenv("CC", "no-such-cc -m64")
    with pytest.raises(DeviceError, match="CC names the C compiler 'no-such-cc'"):
        CCompiler()


@pytest.mark.parametrize(
    ("command", "message"),
    [('"cc', "CC is not a command"), ("true", "does not behave as"), ("false", "gave no reason")],
)
def test_a_broken_compiler_is_one_error(monkeypatch, command, message):
    monkeypatch.setenv("CC", command)
    with pytest.raises(DeviceError, match=message):
        CCompiler()


def test_cc_may_be_a_path_with_spaces(monkeypatch, tmp_path):
    (compiler := tmp_path / "Program Files" / "cc").parent.mkdir()
    compiler.symlink_to(shutil.which("cc") or pytest.skip("needs cc"))
    monkeypatch.setenv("CC", str(compiler))
    assert CCompiler().identity.startswith(f"'{compiler}' ")


def test_a_compilers_complaint_is_passed_on(cpu, tmp_path):
    (source := tmp_path / "broken.c").write_text("#error out of iron")
    with pytest.raises(DeviceError, match="out of iron"):
        cpu.compile([Kernel(Contract("broken", (), {"n": int}), source)])


@pytest.mark.parametrize("threads", [0, -1, 257, 1.5, "2"])
def test_impossible_thread_counts_are_refused(threads):
    with pytest.raises(InputError, match="threads must be between 1 and 256"):
        open_device("cpu", threads)


def test_an_impossible_allocation_gives_both_sizes(cpu):
    with pytest.raises(CapacityError, match=r"allocate 1,000\.0 TB of memory; .* are free"):
        cpu.allocate((10**15,), np.uint8)
