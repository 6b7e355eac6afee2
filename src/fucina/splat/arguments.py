"""Checks of what a caller hands in. Each returns the plain value, or raises an `InputError`."""

from collections.abc import Iterable
from numbers import Integral

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import InputError


def as_floats(name: str, values: object, dtype: type[np.floating] = np.float32) -> Array:
    try:
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be an array of numbers.") from error


def as_whole(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


def as_switch(name: str, value: object) -> bool:
    """A string such as `"no"` would count as true."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise InputError(f"{name} must be True or False, not {value!r}.")


def as_strings(name: str, value: object) -> list[str]:
    """One string stands for a list of it."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    strings = [item for item in items if isinstance(item, str)]
    if len(strings) < len(items):
        raise InputError(f"{name} must be a string or a list of strings, not {value!r}.")
    return strings
