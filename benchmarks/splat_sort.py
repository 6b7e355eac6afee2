"""Time the radix sort, with its scan on the device and on the host, beside `torch.sort`.

    python benchmarks/splat_sort.py --device cuda

All are stable sorts of the same keys that also give each key's old place, and each result is
checked against NumPy's. `torch.sort` gets the narrowest type that holds the keys.
"""

import argparse
import importlib.util
import json
import statistics
import time

import numpy as np

from fucina.device import open_device
from fucina.evidence.variants import Choices
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.sort import RadixSort
from fucina.splat.kernels.variants import stages
from fucina.splat.kernels.work import record

REPEATS = 21


def median_ms(seconds):
    return round(1e3 * statistics.median(seconds[1:]), 4)


def time_ours(device, scan, keys, bits, order):
    launcher = Launcher(device.backend, Choices(stages(device.backend), {"sort": scan}))
    chunk = launcher.shapes.depth_chunk if bits == 32 else launcher.shapes.tile_chunk
    sort = RadixSort(device, launcher, len(keys), bits, chunk)
    count = device.upload(np.array([len(keys)], np.int32))
    program, seconds = record(device, launcher.choices, sort.work(count)), []
    originals = device.upload(keys), device.upload(np.arange(len(keys), dtype=np.int32))
    for _ in range(REPEATS):
        for buffer, original in zip(sort.unsorted, originals, strict=True):
            device.copy(buffer, original)
        seconds.append(program.time())
    np.testing.assert_array_equal(device.read(sort.sorted.values), order)
    return median_ms(seconds)


def time_torch(device, keys, bits, order):
    import torch

    narrow = torch.tensor(keys.astype(np.int16 if bits < 16 else np.int32), device=device.backend)
    seconds = []
    if device.backend == "cpu":
        torch.set_num_threads(device.threads)
        for _ in range(REPEATS):
            start = time.perf_counter()
            places = torch.sort(narrow, stable=True).indices
            seconds.append(time.perf_counter() - start)
    else:  # As a graph, like ours, so that neither pays for its launches.
        torch.sort(narrow, stable=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            places = torch.sort(narrow, stable=True).indices
        for _ in range(REPEATS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            seconds.append(start.elapsed_time(end) / 1e3)
    np.testing.assert_array_equal(places.cpu().numpy(), order)
    return median_ms(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--splats", type=int, default=426_666)
    parser.add_argument("--pairs", type=int, default=2_000_000)
    parser.add_argument("--tiles", type=int, default=10_000)
    options = parser.parse_args()

    random = np.random.default_rng(0)
    depths = random.uniform(3, 5, options.splats).astype(np.float32).view(np.uint32)
    tiles = random.integers(options.tiles, size=options.pairs, dtype=np.uint32)
    sorts = {"by depth": (depths, 32), "by tile": (tiles, (options.tiles - 1).bit_length())}
    with open_device(options.device) as device:
        print(json.dumps({"device": device.name}), flush=True)
        for name, (keys, bits) in sorts.items():
            order, row = np.argsort(keys, kind="stable"), {"keys": len(keys), "bits": bits}
            for scan in ("device", "host"):
                row[f"{scan}_scan_ms"] = time_ours(device, scan, keys, bits, order)
            has_torch = importlib.util.find_spec("torch")
            row["torch_sort_ms"] = time_torch(device, keys, bits, order) if has_torch else None
            print(json.dumps({name: row}), flush=True)


if __name__ == "__main__":
    main()
