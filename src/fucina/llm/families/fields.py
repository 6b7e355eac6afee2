"""Checked access to a model's settings, in config.json or in GGUF metadata."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fucina.errors import FormatError, UnsupportedError

# Each limit is far beyond any published model, and low enough to refuse before any work.
MAX_BLOCKS = 2**10
MAX_WIDTH = 2**22
MAX_CONTEXT = 2**25
_SMALLEST, _LARGEST = 1e-30, 1e30


class Fields:
    """The settings under `prefix`. It remembers which were read, so that none goes unnoticed.

    A setting that is null counts as absent, and one without a default is required.
    """

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self.origin = origin
        self._prefix = prefix
        self._values = {
            key.removeprefix(prefix): _plain(value)
            for key, value in values.items()
            if key.startswith(prefix)
        }
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        value = self._values.get(name)
        return default if value is None else value

    def assume(self, **defaults: Any) -> None:
        """Give a family's defaults to the settings that are left out."""
        self._values = defaults | self._values

    def replace(self, name: str, value: Any) -> None:
        self._values[name] = value

    def count(
        self, name: str, default: int | None = None, limit: int = MAX_WIDTH, least: int = 1
    ) -> int:
        value = self.get(name, default)
        if not _is_count(value, least, limit):
            raise self.invalid(name, f"a whole number from {least} to {limit:,}")
        return int(value)

    def counts(self, name: str, layers: int) -> list[int]:
        """Return a count for each layer, from a setting that is one for all or a list."""
        values = self.get(name)
        if not isinstance(values, list):
            return [self.count(name)] * layers
        if len(values) != layers or not all(_is_count(value, 1, MAX_WIDTH) for value in values):
            raise self.invalid(name, f"{layers} whole numbers from 1 to {MAX_WIDTH:,}")
        return [int(value) for value in values]

    def pattern(self, name: str, layers: int, period: int) -> list[bool]:
        """Return a flag for each layer. A setting lists them, or gives a period for them.

        In each period the last layer alone is false; with a period of 0, none is.
        """
        value = self.get(name, period)
        if type(value) is int and value >= 0:
            return [not value or (layer + 1) % value > 0 for layer in range(layers)]
        flags = value if isinstance(value, list) else [value] * layers
        if len(flags) != layers or any(flag not in (True, False) for flag in flags):
            raise self.invalid(name, f"true or false for each of {layers} layers")
        return [bool(flag) for flag in flags]

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if not _is_number(value):
            raise self.invalid(name, f"a positive number, from {_SMALLEST} to {_LARGEST}")
        return float(value)

    def numbers(self, name: str, length: int) -> list[float]:
        values = self.get(name)
        if (
            not isinstance(values, list)
            or len(values) != length
            or not all(map(_is_number, values))
        ):
            raise self.invalid(name, f"a list of {length} positive numbers")
        return [float(value) for value in values]

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.invalid(name, "true or false")
        return bool(value)

    def choice(self, name: str, *supported: Any) -> Any:
        """Return a setting that must be one of `supported`, of which the first is its default."""
        value = self.get(name, supported[0])
        if value not in supported:
            raise UnsupportedError(
                f"{self._stated(name)}, which fucina cannot compute. "
                f"It supports {', '.join(map(repr, supported))}."
            )
        return value

    def section(self, name: str) -> "Fields":
        values = self.get(name, {})
        if not isinstance(values, dict):
            raise self.invalid(name, "an object")
        prefix = f"{self._prefix}{name}."
        return Fields({prefix + key: value for key, value in values.items()}, self.origin, prefix)

    def ignore(self, *names: str) -> None:
        """Declare settings that have no effect on a model's results."""
        self._read.update(names)

    def unread(self) -> list[str]:
        """Return the settings that nothing has read, other than those that are switched off."""
        return [name for name, value in self._values.items() if value and name not in self._read]

    def refuse(self, names: list[str]) -> None:
        if names:
            raise UnsupportedError(
                f"{self._stated(names[0])}, a setting that fucina does not compute for this "
                f"family. It knows {', '.join(sorted(self._read))}. "
                "If the setting has no effect on the model, remove it."
            )

    def invalid(self, name: str, wanted: str) -> FormatError:
        return FormatError(f"{self._stated(name)}, but it must be {wanted}.")

    def _stated(self, name: str) -> str:
        value = self._values.get(name)
        stated = "is missing" if value is None else f"is {reprlib.repr(value)}"
        return f"{self.origin}: {self._prefix + name!r} {stated}"


def _is_count(value: Any, least: int, limit: int) -> bool:
    return type(value) in (int, float) and least <= value <= limit and not value % 1


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and _SMALLEST <= value <= _LARGEST


def _plain(value: Any) -> Any:
    """GGUF may give a setting once for each layer; where all agree, it is that one value."""
    if isinstance(value, np.ndarray):
        uniform = value.size and (value == value[0]).all()
        return value[0].item() if uniform else value[:MAX_BLOCKS].tolist()
    return value.item() if isinstance(value, np.generic) else value
