"""A harness is only worth what it catches, so each kind of fault is planted once."""

import numpy as np
import pytest

from fucina.device import Tolerance
from fucina.evidence.harness import CheckError, Harness, compare
from tests.device.probes import TWICE


def check_twice(device, fault):
    harness = Harness(device)
    x = np.linspace(1, 2, 1000, dtype=np.float32)
    y = harness.allocate(x.shape, np.float32)
    harness.run(TWICE.bind(x=harness.upload(x), y=y, fault=fault))
    harness.expect(y, 2 * x.astype(np.float64))
    return harness, y


def test_a_right_kernel_passes_and_counts_as_written(cpu):
    harness, y = check_twice(cpu, 0)
    with pytest.raises(CheckError, match="past the count"):
        harness.expect_unwritten(y[999:])
    with pytest.raises(CheckError, match="no launch"):
        harness.expect(harness.upload(np.zeros(3)), np.zeros(3))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, "stray write at byte 4000 of the 4000 bytes of twice.y"),
        (2, "stray write at byte -4 "),
        (3, r"1 of 1000 elements .* at \(999,\), is nan"),
        (4, "is nan"),
        (5, "stray write at byte 3999 of the 4000 bytes of twice.x"),
        (6, "is nan"),
        (7, r"1 of 1000 elements .* is 4\.004"),
    ],
    ids=["overrun", "underrun", "unwritten", "nan", "writes-input", "reads-past", "one-wrong"],
)
def test_planted_faults_are_caught(cpu, fault, message):
    with pytest.raises(CheckError, match=message):
        check_twice(cpu, fault)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([np.nan], [np.nan]), ([1.0], [np.inf]), ([1.0, 5.0], [np.inf, 1.0]), ([1.0], [1.0, 1.0])],
)
def test_a_broken_reference_passes_nothing(actual, expected):
    with pytest.raises(CheckError), np.errstate(invalid="ignore"):
        compare("y", np.array(actual), expected, Tolerance(1.0, 1.0, 1.0))
