import numpy as np
import pytest

from fucina.evidence.harness import Harness
from fucina.splat.kernels.launcher import Launcher
from fucina.splat.kernels.sort import RadixSort


@pytest.mark.parametrize(
    ("count", "bits", "distinct"),
    [(0, 32, 1), (1, 32, 1), (4096, 8, 256), (4097, 13, 3), (9001, 32, 2**32), (20_000, 17, 5000)],
)
def test_the_sort_is_numpys_stable_sort(device, count, bits, distinct):
    random = np.random.default_rng(count)
    # The largest key is also what pads a chunk.
    choices = np.append(random.integers(2**bits, size=min(distinct, count + 1) - 1), 2**bits - 1)
    keys = random.choice(choices, count).astype(np.uint32)
    harness, launcher = Harness(device), Launcher(device.backend)
    sort = RadixSort(harness, launcher, count + 5000, bits, 4096)
    device.write(sort.unsorted.keys[:count], keys)
    device.write(sort.unsorted.values[:count], np.arange(count, dtype=np.int32))
    harness.run(*sort.launches(harness.upload(np.array([count], np.int32))))

    order = np.argsort(keys, kind="stable")
    harness.expect(sort.sorted.keys[:count], keys[order])
    harness.expect(sort.sorted.values[:count], order)
    harness.expect_unwritten(sort.sorted.values[count:])


def test_millions_of_keys_are_sorted(cuda):
    """More chunks than one round of the scan takes."""
    count = 5_000_003
    keys = np.random.default_rng(0).integers(2**14, size=count, dtype=np.uint32)
    launcher = Launcher(cuda.backend)
    sort = RadixSort(cuda, launcher, count, 14, launcher.shapes.tile_chunk)
    cuda.write(sort.unsorted.keys, keys)
    cuda.write(sort.unsorted.values, np.arange(count, dtype=np.int32))
    cuda.run(*sort.launches(cuda.upload(np.array([count], np.int32))))
    np.testing.assert_array_equal(cuda.read(sort.sorted.values), np.argsort(keys, kind="stable"))
