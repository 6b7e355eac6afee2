"""The same cases on a GPU and on the simulator, which shows that the two mean the same."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fucina.device import Contract, Grid, Kernel, reads, updates, writes
from fucina.device.kernel import ContractError
from fucina.errors import CapacityError, DeviceError, StorageError
from fucina.evidence.harness import Harness
from tests.simulator import KernelFaultError


def probe(number, name, *operands, **scalars):
    source = Path(__file__).with_name("cuda_probes.cu")
    return Kernel(
        Contract(name, operands, scalars), source, {"PROBE": number, "STARTS_EARLY": number == 2}
    )


COLLECTIVES = probe(
    0,
    "collectives",
    reads("values", np.int32, ("n", 128)),
    writes("out", np.int32, ("n", 5, 128)),
    updates("total", np.int32, (1,)),
)
TILE_PRODUCTS = probe(
    1,
    "tile_products",
    reads("a", np.float16, (16, 16)),
    reads("b", np.float16, (16, 16)),
    writes("out", np.float32, (2, 16, 16)),
)
DOUBLE_AND_ADD = probe(2, "double_and_add", updates("values", np.int32, ("n",)), term=int)
FAULTY = probe(3, "faulty", writes("out", np.int32, (64,)), fault=int)


@pytest.fixture(params=["simulated", "cuda"])
def gpu(request):
    return request.getfixturevalue(request.param)


def double_and_add(buffer, term):
    return DOUBLE_AND_ADD.bind(Grid((3,), 64), values=buffer, term=term)


def test_collectives(gpu):
    harness = Harness(gpu)
    values = np.random.default_rng(0).integers(0, 1000, (3, 128), np.int32)
    out, total = harness.allocate((3, 5, 128), np.int32), harness.upload(np.zeros(1, np.int32))
    grid = Grid((3,), 128)
    harness.run(COLLECTIVES.bind(grid, values=harness.upload(values), out=out, total=total))

    warps = values.reshape(3, 4, 32)
    alike = (warps[..., None] % 3 == warps[..., None, :] % 3).sum(-1).reshape(3, 128)
    rows = [
        values[:, ::-1],
        (values.sum(1) + values.max(1))[:, None].repeat(128, 1),
        warps.cumsum(-1).reshape(3, 128),
        alike + (values % 2).sum(1, keepdims=True),
        (warps % 2).sum(-1).repeat(32, 1) + 255 * -128 - 1 + 2 * 127 + 3,
    ]
    harness.expect(out, np.stack(rows, axis=1))
    harness.expect(total, [values.sum()])


def test_tensor_core_fragments(gpu):
    harness = Harness(gpu)
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 16, 16)).astype(np.float16)
    out = harness.allocate((2, 16, 16), np.float32)
    grid = Grid((1,), 32, 1024)
    harness.run(TILE_PRODUCTS.bind(grid, a=harness.upload(a), b=harness.upload(b), out=out))
    b[-1] = 0
    harness.expect(out, [a @ b.T, a @ b])


def test_launches_replays_and_copies_take_effect_in_order(gpu):
    buffer, other = gpu.allocate((5000,), np.int32), gpu.allocate((5000,), np.int32)
    program = gpu.record([double_and_add(buffer, term) for term in (1, 0, 1)])
    program.replay()
    gpu.copy(other, buffer)
    ones = np.ones(5000, np.int32)
    gpu.write(buffer, ones)
    ones[:] = 9
    assert program.time(2) > 0
    assert [seconds > 0 for seconds in program.time_launches()] == [True] * 3
    assert set(gpu.read(other)) == {0b101}
    assert set(gpu.read(buffer)) == {0b1_101_101_101}


def test_any_thread_may_use_the_device(gpu):
    def work(term):
        buffer = gpu.upload(np.full(100, term, np.int32))
        gpu.run(double_and_add(buffer, term))
        return set(gpu.read(buffer))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [{3 * term} for term in range(8)]


def test_a_grid_past_the_limits_is_refused(gpu):
    buffer = gpu.allocate((1,), np.int32)
    for grid in Grid((0,), 32), Grid((1, 65536), 32), Grid((1,), 32, gpu.shared_bytes + 1):
        with pytest.raises(ContractError, match="cannot launch"):
            gpu.run(DOUBLE_AND_ADD.bind(grid, values=buffer, term=0))


def test_a_file_larger_than_the_staging_memory(cuda, tmp_path):
    content = np.random.default_rng(0).integers(0, 256, 41_000_003, np.uint8)
    content.tofile(tmp_path / "file")
    assert np.array_equal(cuda.read(cuda.map_file(tmp_path / "file")), content)
    with pytest.raises(StorageError, match="absent"):
        cuda.map_file(tmp_path / "absent")


def test_reserved_memory_may_exceed_the_gpu_and_keeps_its_content_as_it_grows(cuda):
    buffer = cuda.reserve((2 * cuda.free_bytes() // 4,), np.int32)
    cuda.commit(buffer[:1000])
    cuda.run(double_and_add(buffer[:1000], 7))
    cuda.commit(buffer[:20_000_000])
    cuda.run(double_and_add(buffer[:20_000_000], 1))
    assert np.bincount(cuda.read(buffer[:20_000_000]))[[1, 15]].tolist() == [19_999_000, 1000]


def test_too_large_an_allocation_names_both_sizes(cuda):
    with pytest.raises(CapacityError, match=r"allocate 10.0 TB of GPU memory; .*B are free"):
        cuda.allocate((10**13,), np.uint8)


def test_later_reads_keep_their_moments_content_even_past_closing(cuda):
    other = type(cuda)()
    buffer = other.allocate((3,), np.int32)
    program, pending = other.record([double_and_add(buffer, 1)]), []
    for _ in range(20):
        other.read_later(buffer)  # Dropped at once.
        program.replay()
        pending.append(other.read_later(buffer))
    other.close()
    assert [read().tolist() for read in pending] == [[2**n - 1] * 3 for n in range(1, 21)]


def test_a_closed_device_says_so(cuda):
    other = type(cuda)()
    program = other.record([double_and_add(other.allocate((1,), np.int32), 1)])
    other.close()
    with pytest.raises(DeviceError, match="closed"):
        program.replay()


@pytest.mark.parametrize(
    ("fault", "message"), list(enumerate(["misaligned", "out of bounds", "never come", "past the"]))
)
def test_the_simulator_reports_faults(simulated, fault, message):
    out = simulated.allocate((64,), np.int32)
    with pytest.raises(KernelFaultError, match=message):
        simulated.run(FAULTY.bind(Grid((1,), 64), out=out, fault=fault))


def test_the_simulator_shows_a_missing_barrier_as_poison(simulated):
    out = simulated.allocate((64,), np.int32)
    simulated.run(FAULTY.bind(Grid((1,), 64), out=out, fault=4))
    assert -1 in simulated.read(out)
