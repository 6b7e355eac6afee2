"""Sizes in bytes, as people type and read them."""

import re
import reprlib
from fractions import Fraction
from numbers import Real

from fucina.errors import InputError

_LARGEST = 2**63
_LONGEST_TEXT = 64
_PREFIXES = "kmgt"
# A comma only ever groups thousands: `1,5G` and `0,800G` are refused, not read as 15 or 800 GB.
_SIZE = re.compile(
    r"(?P<number>(?:[1-9][0-9]{0,2}(?:[, ][0-9]{3})+|[0-9]+(?:_[0-9]+)*|(?=\.[0-9]))"
    r"(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?:b|bytes?)?"
)


def parse_size(size: str | float, name: str = "The size") -> int:
    """Return the bytes in `105MB`, `0.8G`, `2 GiB`, `800_000_000` or a number, rounded down.

    `k`, `M`, `G` and `T` are powers of 1,000, and with `i`, of 1,024. `name` is for the error.
    """
    if isinstance(size, Real) and not isinstance(size, bool) and 0 <= size < _LARGEST:
        return int(size)
    text = " ".join(size.split()).lower() if isinstance(size, str) else ""
    if len(text) <= _LONGEST_TEXT and (match := _SIZE.fullmatch(text)):
        power = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
        unit: int = (1024 if match["binary"] else 1000) ** power
        count = int(Fraction(re.sub("[, _]", "", match["number"])) * unit)
        if count < _LARGEST:
            return count
    raise InputError(
        f"{name} must be a number of bytes, such as 800MB, 0.8G, 2GiB or 800_000_000, "
        f"not {reprlib.repr(size)}."
    )


def format_bytes(count: float) -> str:
    """Return a size in decimal units, for messages: `1.42 GB`."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.{2 if count < 10 * size else 1}f} {unit}"
    return f"{count:.0f} bytes"
