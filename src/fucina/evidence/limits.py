"""What a device can do at best, measured, for speeds to be held against."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fucina.device import Buffer, Contract, Device, Grid, Kernel, Launch, reads, writes
from fucina.device.cpu import CpuDevice
from fucina.device.cuda import Gpu
from fucina.evidence.harness import Harness
from fucina.evidence.variants import SOURCE_SUFFIXES
from fucina.evidence.workload import Arithmetic, Case, Job

ROW = 2**16
"""The words that one task or block of the bandwidth kernel adds up."""
_THREADS = {"cpu": 1, "cuda": 512, "webgpu": 256}
_BYTES = {"cpu": 2**29, "cuda": 2**32, "webgpu": 2**32}  # Many times the largest cache.
_SUM_WORDS = Contract(
    "sum_words",
    (
        reads("words", np.uint32, ("rows", "ROW"), alignment=16),
        writes("sums", np.uint32, ("rows",)),
    ),
)

PRODUCTS = 3 << 18
"""Those of one task or block of the arithmetic kernel, in each of its rounds."""
_ARITHMETIC: dict[str, tuple[Arithmetic, ...]] = {
    "cpu": ("f32", "i8"),
    "cuda": ("f32", "i8", "f16"),
    "webgpu": ("f32", "i8"),
}
_MULTIPLY_ONES = Contract(
    "multiply_ones", (writes("products", np.uint32, ("tasks",)),), {"one": int, "rounds": int}
)
_NAME_SUBGROUPS = Contract("name_subgroups", (writes("places", np.uint32, ("threads", 3)),))


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    """Read from memory, past the caches."""
    operations_per_second: dict[Arithmetic, float]
    launch_seconds: float
    """What a profile shows for a kernel that does nothing."""


def measure_limits(device: Device) -> Limits:
    """Take the best of a few passes for each rate."""
    if isinstance(device, Gpu):
        tasks, rounds = 16 * device.multiprocessors, 128
    elif not device.on_host:  # WebGPU does not say how wide a GPU is.
        tasks, rounds = 4096, 64
    else:
        tasks, rounds = 16 * (device.threads if isinstance(device, CpuDevice) else 1), 16
    products = device.allocate((tasks,), np.uint32)
    rates = {}
    for arithmetic in _ARITHMETIC[device.backend]:
        program = device.record([multiply_ones(device, arithmetic, rounds, products)])
        rates[arithmetic] = 2 * PRODUCTS * rounds * tasks / min(program.time() for _ in range(8))
    empty = device.record([multiply_ones(device, "f32", 0, products[:1])] * 32)
    return Limits(read_bandwidth(device), rates, statistics.median(empty.time_launches()))


def multiply_ones(device: Device, arithmetic: Arithmetic, rounds: int, products: Buffer) -> Launch:
    warpgroups = arithmetic == "f16" and isinstance(device, Gpu) and device.warpgroups
    grid = Grid(products.shape, 256, 64 * 128 * warpgroups)
    kernel = Kernel(
        _MULTIPLY_ONES,
        _source(_MULTIPLY_ONES, device),
        {
            "PRODUCTS": PRODUCTS,
            "BYTES": arithmetic == "i8",
            "HALVES": arithmetic == "f16",
            "SUM": "int" if arithmetic == "i8" else "float",
            "WARPGROUPS": warpgroups,
            "THREADS": grid.threads,
            "SHARED_BYTES": grid.shared_bytes,
        },
    )
    return kernel.bind(grid, products=products, one=1, rounds=rounds)


def sum_rows(device: Device, words: Buffer, sums: Buffer) -> Launch:
    threads = _THREADS[device.backend]
    kernel = Kernel(_SUM_WORDS, _source(_SUM_WORDS, device), {"ROW": ROW, "THREADS": threads})
    return kernel.bind(Grid(sums.shape, threads), words=words, sums=sums)


def read_bandwidth(device: Device) -> float:
    """Return the bytes a second at which a kernel reads memory: the best of a few passes."""
    wanted = _BYTES["cpu" if device.on_host else device.backend]
    rows = max(1, min(wanted, device.free_bytes() // 2, device.largest_operand) // (4 * ROW))
    words = device.allocate((rows, ROW), np.uint32)
    # Untouched pages would all be one page of zeros, which fits the cache.
    device.write(words[:1], np.random.default_rng(0).integers(0, 2**32, (1, ROW), np.uint32))
    filled = 1
    while count := min(filled, rows - filled):
        device.copy(words[filled : filled + count], words[:count])
        filled += count
    program = device.record([sum_rows(device, words, device.allocate((rows,), np.uint32))])
    return words.nbytes / min(program.time() for _ in range(8))


def _source(contract: Contract, device: Device) -> Path:
    return Path(__file__).parent / "kernels" / f"{contract.name}{SOURCE_SUFFIXES[device.backend]}"


def _check_bandwidth(harness: Harness) -> None:
    words = np.random.default_rng(0).integers(0, 2**32, (5, ROW), np.uint32)
    sums = harness.allocate((5,), np.uint32)
    harness.run(sum_rows(harness.device, harness.upload(words), sums))
    harness.expect(sums, words.sum(axis=1, dtype=np.uint32))


def _check_arithmetic(arithmetic: Arithmetic, harness: Harness) -> None:
    products = harness.allocate((3,), np.uint32)
    harness.run(multiply_ones(harness.device, arithmetic, 2, products))
    harness.expect(products, [2 * PRODUCTS] * 3)


def _check_subgroups(harness: Harness) -> None:
    """WebGPU does not promise it, and WGSL kernels that use subgroups rely on it."""
    kernel = Kernel(_NAME_SUBGROUPS, _source(_NAME_SUBGROUPS, harness.device))
    for threads in (32, 256):
        places = harness.allocate((threads, 3), np.uint32)
        harness.run(kernel.bind(Grid((1,), threads), places=places))
        lanes, thread = int(harness.device.read(places)[0, 2]), np.arange(threads)
        lane = thread % max(lanes, 1)
        harness.expect(places, np.column_stack([lane, thread - lane, np.full(threads, lanes)]))


def _cases(backend: str) -> Iterator[Case]:
    if backend == "webgpu":
        yield Case("subgroups are full runs of threads", _check_subgroups)
    yield Case("the bandwidth kernel reads every word", _check_bandwidth)
    for arithmetic in _ARITHMETIC[backend]:
        yield Case(f"every {arithmetic} product counts", partial(_check_arithmetic, arithmetic))


JOB = Job("limits", lambda backend: (), _cases)
"""The kernels that measure are checked like any other."""
