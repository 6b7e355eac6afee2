import numpy as np

from fucina.evidence import limits
from fucina.evidence.harness import Harness


def test_the_bandwidth_kernel_reads_every_word(device):
    harness = Harness(device)
    words = np.random.default_rng(0).integers(0, 2**32, (5, limits.ROW), np.uint32)
    sums = harness.allocate((5,), np.uint32)
    harness.run(limits.sum_rows(device, harness.upload(words), sums))
    harness.expect(sums, words.sum(axis=1, dtype=np.uint32))
