"""What a device can do at best, measured, for speeds to be held against."""

from pathlib import Path

import numpy as np

from fucina.device import Buffer, Contract, Device, Grid, Kernel, Launch, reads, writes

ROW = 2**16
_THREADS = 512
_SOURCES = {"cpu": "sum_words.c", "cuda": "sum_words.cu"}
_BYTES = {"cpu": 2**29, "cuda": 2**32}  # Many times the largest cache.
_SUM_WORDS = Contract(
    "sum_words",
    (
        reads("words", np.uint32, ("rows", "ROW"), alignment=16),
        writes("sums", np.uint32, ("rows",)),
    ),
)


def sum_rows(device: Device, words: Buffer, sums: Buffer) -> Launch:
    source = Path(__file__).parent / "kernels" / _SOURCES[device.backend]
    kernel = Kernel(_SUM_WORDS, source, {"ROW": ROW, "THREADS": _THREADS})
    return kernel.bind(Grid(sums.shape, _THREADS), words=words, sums=sums)


def read_bandwidth(device: Device) -> float:
    """Return the bytes a second at which a kernel reads memory: the best of a few passes."""
    rows = max(1, min(_BYTES[device.backend], device.free_bytes() // 2) // (4 * ROW))
    words = device.allocate((rows, ROW), np.uint32)
    # Untouched pages would all be one page of zeros, which fits the cache.
    device.write(words[:1], np.random.default_rng(0).integers(0, 2**32, (1, ROW), np.uint32))
    filled = 1
    while count := min(filled, rows - filled):
        device.copy(words[filled : filled + count], words[:count])
        filled += count
    program = device.record([sum_rows(device, words, device.allocate((rows,), np.uint32))])
    return words.nbytes / min(program.time() for _ in range(8))
