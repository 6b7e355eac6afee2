import numpy as np
import pytest

from fucina.errors import InputError
from fucina.sizes import parse_size


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("105MB", 105_000_000),
        ("105.5 mb", 105_500_000),
        (" 0.8G\r\n", 800_000_000),
        (".5g", 500_000_000),
        ("4.35GB", 4_350_000_000),
        ("2\N{NO-BREAK SPACE}GiB", 2**31),
        ("512Mi", 2**29),
        ("1k", 1000),
        ("1T", 10**12),
        ("800_000_000", 800_000_000),
        ("821,847,360 bytes", 821_847_360),
        ("1,422.2 MB", 1_422_200_000),
        ("1 000 000", 10**6),
        ("8e8", 800_000_000),
        ("0", 0),
        (1000, 1000),
        (8e8, 800_000_000),
        (np.int64(7), 7),
    ],
)
def test_sizes_read_as_typed(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize(
    "size",
    [
        *("", "G", ".", "-1G", "1,5G", "0,800G", "1.2.3", "5 apples", "1iB", "nan", "1e99"),
        *("9" * 5000, -1, float("nan"), float("inf"), True, None),
    ],
    ids=lambda size: repr(size)[:12],
)
def test_anything_else_is_refused_by_name(size):
    with pytest.raises(InputError, match="--size must be a number of bytes"):
        parse_size(size, "--size")
