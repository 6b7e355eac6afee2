"""The WebGPU device itself: its memory, its bindings and its clock."""

import ctypes
import struct
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fucina.device import Contract, Grid, Kernel, open_device, reads, record_type, updates, writes
from fucina.device.kernel import ContractError
from fucina.device.webgpu import heaps
from fucina.errors import CapacityError, DeviceError, InputError, UnsupportedError
from fucina.evidence.harness import CheckError, Harness

RECORD = record_type("Record", target=np.int32, wide=np.int64, grid=(np.float32, (2, 3)))


def probe(number, name, *operands, **scalars):
    source = Path(__file__).with_name("probes.wgsl")
    return Kernel(Contract(name, operands, scalars), source, {"PROBE": number, "FACTOR": 0.5})


DOUBLE_AND_ADD = probe(0, "double_and_add", updates("values", np.int32, ("n",)), term=int)
SCALE = probe(
    1, "scale", reads("x", np.float32, ("n",)), writes("y", np.float32, ("n",)), shift=int
)
UNPACK = probe(2, "unpack", reads("bytes", np.uint8, (32,)), updates("records", RECORD, (2,)))
ADD_UP = probe(3, "add_up", updates("total", np.float32, (1,)))
HOARD = probe(4, "hoard", writes("out", np.uint32, ("n",)))


def double_and_add(values, term):
    return DOUBLE_AND_ADD.bind(Grid((-(-values.shape[0] // 64),), 64), values=values, term=term)


def scale(x, y, shift=0):
    return SCALE.bind(Grid((2,), 64), x=x, y=y, shift=shift)


@pytest.fixture(scope="module")
def cramped(webgpu):
    """The same adapter, as if its buffers held 64 KiB."""
    from fucina.device.webgpu.adapter import choose_adapter
    from fucina.device.webgpu.backend import WebGpuDevice

    return WebGpuDevice(choose_adapter(webgpu.name), piece_bytes=1 << 16)


def test_copies_and_replays_keep_their_order(webgpu):
    values = webgpu.upload(np.arange(100, dtype=np.int32))
    program = webgpu.record([double_and_add(values, 1), double_and_add(values, -3)])
    expected, seen = np.arange(100), []
    for step in range(40):
        program.replay()
        expected = (4 * expected - 1).astype(np.int32)
        seen.append((webgpu.read_later(values), expected.copy()))
        webgpu.write(values[:1], np.array([step], np.int32))
        webgpu.copy(values[1:2], values[:1])
        expected[:2] = step
    for later, then in reversed(seen):
        np.testing.assert_array_equal(later(), then)


def test_copies_take_any_bytes_across_any_cuts(cramped):
    random = np.random.default_rng(0)
    mirror = random.integers(0, 256, 300_001, np.uint8)
    buffer = cramped.upload(mirror)
    for unit in (1, 4) * 4:
        size, start, to = unit * random.integers(1, 70_000 // unit, 3)
        to += 150_000
        mirror[start : start + size] = data = random.integers(0, 256, size, np.uint8)
        cramped.write(buffer[start : start + size], data)
        mirror[to : to + size] = data
        cramped.copy(buffer[to : to + size], buffer[start : start + size])
        np.testing.assert_array_equal(cramped.read(buffer[start + 1 :]), mirror[start + 1 :])


def test_views_of_one_arena_start_anywhere_and_cross_cuts(cramped):
    mirror = np.arange(60_000, dtype=np.float32)
    arena, programs = cramped.upload(mirror), []
    places = [(1, 5003), (16_001, 32_700), (15_500, 49_000), (33_000, 16_900), (7, 59_000)]
    for x, y in places:
        programs.append(cramped.record([scale(arena[x : x + 1000], arena[y : y + 1000])]))
        for program, (x, y) in zip(programs, places, strict=False):
            program.replay()
            mirror[y : y + 1000] = mirror[x : x + 1000] / 2
    np.testing.assert_array_equal(cramped.read(arena), mirror)
    with pytest.raises(CapacityError, match=r"scale\.y would have 80\.0 kB.*can be given 53\.2 kB"):
        cramped.record([scale(arena[:20_000], arena[20_000:40_000])])


def test_a_reserved_buffer_grows_under_a_recorded_program(webgpu):
    free = webgpu.free_bytes()
    pool = webgpu.reserve((20_000_000,), np.int32)
    assert free - webgpu.free_bytes() < pool.nbytes // 4
    program = webgpu.record([double_and_add(pool[:64], 1)])
    for end in (64, 64, 5_000_000):
        webgpu.commit(pool[:end])
        program.replay()
    assert (webgpu.read(pool[:64]) == 7).all()
    assert not webgpu.read(pool[4_999_000:5_000_000]).any()


@pytest.mark.parametrize("megabytes", [170, 200, 400])
def test_reserved_buffers_that_fit_can_grow_to_their_ends(webgpu, monkeypatch, megabytes):
    """A buffer grows by moving, so for a moment its old and its new memory are both held."""
    capacity, peaks = megabytes * 10**6, []
    monkeypatch.setattr("fucina.device.webgpu.heaps.usable_bytes", lambda info: capacity)
    with open_device("webgpu") as device:
        pools = [device.reserve((size,), np.int32) for size in (25_000_000, 12_500_000)]
        program = device.record([double_and_add(pool[:64], 1) for pool in pools])
        program.replay()
        queue, destroy = device._queue, device._queue.destroy
        queue.destroy = lambda old: peaks.append(queue.allocated) or destroy(old)
        for end in range(0, 25_000_001, 500_000):
            for pool in pools:
                device.commit(pool[:end])
        assert max(peaks) <= capacity
        assert device.free_bytes() == pytest.approx(capacity - 150e6, abs=1e5)
        assert all((device.read(pool[:64]) == 1).all() for pool in pools)


@pytest.mark.parametrize(("lengthy", "submissions"), [(False, 1), (True, 3)])
def test_lengthy_kernels_are_submitted_a_few_at_a_time(webgpu, monkeypatch, lengthy, submissions):
    values, submitted, submit = webgpu.allocate((64,), np.int32), [], webgpu._queue.submit
    kernel = replace(DOUBLE_AND_ADD, constants={"PROBE": 0, "LENGTHY": lengthy})
    launches = [replace(double_and_add(values, term), kernel=kernel) for term in range(17)]
    program = webgpu.record(launches)
    monkeypatch.setattr(webgpu._queue, "submit", lambda each: submitted.append(0) or submit(each))
    for replays in range(1, 4):
        webgpu.write(values, np.zeros(64, np.int32))
        program.replay()
        assert len(submitted) == replays * submissions
    assert (webgpu.read(values) == sum(term << 16 - term for term in range(17))).all()


def test_a_grid_may_pass_the_limit_of_one_dispatch(webgpu):
    values = webgpu.upload(np.arange(70_000, dtype=np.int32))
    webgpu.run(DOUBLE_AND_ADD.bind(Grid(values.shape, 1), values=values, term=1))
    np.testing.assert_array_equal(webgpu.read(values), 2 * np.arange(70_000) + 1)


@pytest.mark.parametrize(("shift", "byte"), [(1, 256), (-1, -4)])
def test_guard_bands_see_an_overrun_on_either_side(webgpu, shift, byte):
    harness = Harness(webgpu)
    x, y = harness.upload(np.ones(64, np.float32)), harness.allocate((64,), np.float32)
    with pytest.raises(CheckError, match=f"stray write at byte {byte} of"):
        harness.run(scale(x, y, shift))


def test_records_views_and_unrolled_loops(webgpu):
    records = np.zeros(2, RECORD)
    records[0] = 0, 2**40 + 3, [[1, 2, 3], [4, 5, 6]]
    words, harness = 1 << np.arange(8, dtype=np.uint32), Harness(webgpu)
    buffer, data = harness.upload(records), harness.upload(np.tile(words, 2).view(np.uint8))
    harness.run(UNPACK.bind(Grid((1,), 1), bytes=data[16:48], records=buffer))
    records[1] = 0b1010101, 2**40 + 3, [[0, 0, 0], [0, 0, 2]]
    assert (webgpu.read(buffer) == records).all()
    with pytest.raises(ContractError, match=r"unpack\.bytes is not aligned for vec4u"):
        webgpu.record([UNPACK.bind(Grid((1,), 1), bytes=data[4:36], records=buffer)])


def test_a_feature_that_the_adapter_lacks_is_refused_by_name(webgpu, monkeypatch):
    if {"subgroups", "f16", "float-atomics"} <= webgpu.features:
        total = webgpu.allocate((1,), np.float32)
        webgpu.run(ADD_UP.bind(Grid((3,), 64), total=total))
        assert webgpu.read(total)[0] == 3 * sum(range(64))
    monkeypatch.setenv("FUCINA_WEBGPU_WITHOUT", "f16, subgroups,float-atomics")
    with open_device("webgpu") as lesser:
        launch = ADD_UP.bind(Grid((3,), 64), total=lesser.allocate((1,), np.float32))
        with pytest.raises(UnsupportedError, match="needs f16 and float-atomics and subgroups"):
            lesser.run(launch)
    monkeypatch.setenv("FUCINA_WEBGPU_WITHOUT", "f64")
    with pytest.raises(InputError, match="may list subgroups, f16, float-atomics, timestamps"):
        open_device("webgpu")


def test_workgroup_memory_is_held_to_apples_limit(webgpu):
    def hoard(words):
        kernel = replace(HOARD, constants={"PROBE": 4, "WORDS": words})
        webgpu.run(kernel.bind(Grid((1,), 1), out=webgpu.allocate((1,), np.uint32)))

    hoard(8192)
    with pytest.raises(DeviceError, match="hoard has 32,784 bytes of workgroup memory"):
        hoard(8196)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fn scale() {\n\n  let a: u32 = 1.5;\n}", r"(?s)could not compile scale.*mine\.wgsl:3"),
        ("#if 1\n", r"mine\.wgsl: an #if has no #endif"),
        ("\n#endif\n", r"mine\.wgsl:2: #endif has no #if"),
        ("#if ().x\n#endif", "is no expression of integers"),
        ("#define A 1", "cannot read the directive #define"),
        ('#include "none.wgsl"', 'no file "none.wgsl"'),
        ("#unroll\nfor (var i = 0; i < n; i++) {}", r"mine\.wgsl:2: n is no constant"),
        ("fn scale() { op.z[0] = 1; }", "scale has no buffer named z"),
    ],
)
def test_a_fault_in_a_source_is_named_with_its_place(webgpu, text, message):
    x, y = (webgpu.allocate((4,), np.float32) for _ in range(2))
    kernel = replace(SCALE, edited=f'#line 1 "mine.wgsl"\n{text}')
    with pytest.raises(DeviceError, match=message):
        webgpu.record([replace(scale(x, y), kernel=kernel)])


@pytest.mark.parametrize("without", ["", "timestamps"])
def test_launches_are_dated_in_order_by_the_hosts_clock(webgpu, monkeypatch, without):
    monkeypatch.setenv("FUCINA_WEBGPU_WITHOUT", without)
    with open_device("webgpu") as device:
        values = device.allocate((64,), np.int32)
        program = device.record([double_and_add(values, 1)] * 70)
        start, first = time.perf_counter(), device.timestamp()
        replays = [program.replay_timed() for _ in range(2 if without else 31)]  # Fills a page.
        last = device.timestamp()
        ends = [end for later in replays for _, end in later()]
        moments = [start, first(), *ends, last(), time.perf_counter()]
        assert moments == sorted(moments)
        assert len(set(ends)) == len(ends)
        assert program.time(2) > 0
        assert (device.read(values) == -1).all()


def test_memory_is_counted_and_an_excess_refused(webgpu):
    buffer = webgpu.allocate((1 << 20,), np.uint8)
    free = webgpu.free_bytes()
    del buffer
    assert webgpu.free_bytes() >= free + (1 << 20)
    with pytest.raises(CapacityError, match=r"Could not allocate 1,125\.9 TB"):
        webgpu.allocate((1 << 50,), np.uint8)


@pytest.mark.parametrize(
    ("api", "free", "usable"), [("Metal", 7, 7), ("Metal", 20, 16), ("Vulkan", 20, 12)]
)
def test_a_gpu_that_shares_memory_gets_what_is_free_and_allowed(monkeypatch, api, free, usable):
    monkeypatch.setattr(heaps, "available_memory", lambda: free << 30)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=24 << 30))
    info = {"adapter_type": "IntegratedGPU", "backend_type": api}
    assert heaps.usable_bytes(info) == usable << 30


def test_an_adapter_with_less_workgroup_memory_is_refused(webgpu, monkeypatch):
    from fucina.device.webgpu.adapter import choose_adapter

    limits = choose_adapter(webgpu.name).limits
    monkeypatch.setitem(limits, "max-compute-workgroup-storage-size", 16384)
    with pytest.raises(DeviceError, match="has 16,384 bytes of workgroup memory"):
        open_device("webgpu")


@pytest.mark.parametrize(("budget", "used", "left"), [(0, 0, 8), (7, 0, 7), (7, 5, 2), (7, 9, 0)])
def test_a_second_device_gets_what_the_first_left_of_a_heap(budget, used, left):
    def report(device, memory):
        struct.pack_into("I", memory, 276, 2)
        struct.pack_into("QIQI", memory, 280, 64, 0, 8, 1)  # The host's heap, and the GPU's.
        (chained,) = struct.unpack_from("P", memory, 8)
        budgets = (ctypes.c_uint64 * 32).from_address(chained + 16)
        budgets[1], budgets[17] = budget, used

    vulkan = SimpleNamespace(vkGetPhysicalDeviceMemoryProperties2=report)
    assert list(heaps._local_heaps(vulkan, None)) == [left]


def test_vulkan_tells_the_adapters_memory(webgpu):
    from fucina.device.webgpu.adapter import choose_adapter

    if webgpu.api != "Vulkan":
        pytest.skip("the adapter is not Vulkan's")
    info = choose_adapter(webgpu.name).info
    assert 1 << 26 < heaps.vulkan_budget(info["vendor_id"], info["device_id"]) < 1 << 42
    assert heaps.vulkan_budget(0, 1) is None
