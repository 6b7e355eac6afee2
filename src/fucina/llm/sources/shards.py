"""Reads safetensors files by rows.

The `safetensors` package maps a whole file, and each page that it touches stays resident.
Plain reads keep a compile small, whatever the size of the model.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fucina.errors import FormatError, StorageError
from fucina.llm.families.tensors import Rows, Tensor
from fucina.llm.formats import BF16, F16, F32, Format
from fucina.llm.gguf import TensorInfo
from fucina.llm.sources.json_files import MAX_JSON_BYTES, parse_json
from fucina.sizes import format_bytes

_BYTES = [Format(name, -1, 1, 1) for name in ("U8", "F8_E4M3", "F8_E5M2", "F8_E8M0")]
_READABLE = {format.name: format for format in (F32, F16, BF16, *_BYTES)}
_AGAIN = "Download or save it again."


class Shard:
    """One safetensors file. It need not exist until something is read from it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def tensors(self, header: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        """Return the tensors in the file, or those of a `header` that came ahead of the file."""
        stored = self._stored if header is None else self._parse(header)
        return {
            name: Tensor(name, info.shape, info.format, partial(self._read, name))
            for name, info in stored.items()
        }

    @cached_property
    def _stored(self) -> dict[str, TensorInfo]:
        start = self._bytes(0, 8, "its header").tobytes()
        if start == b"version ":
            raise FormatError(f"{self.path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        length = int.from_bytes(start, "little")
        if length > MAX_JSON_BYTES:
            raise self._damaged(
                f"its header claims {format_bytes(length)}; "
                f"the limit is {format_bytes(MAX_JSON_BYTES)}"
            )
        text = self._bytes(8, length, "its header").tobytes()
        tensors = self._parse(parse_json(text, f"The header of {self.path}"))
        available = self.path.stat().st_size - 8 - length
        end = 0
        for tensor in sorted(tensors.values(), key=lambda info: (info.offset, info.nbytes)):
            if tensor.offset < end:
                raise self._damaged(f"the tensor {tensor.name!r} overlaps another")
            end = tensor.offset + tensor.nbytes
            if end > available:
                raise self._cut_off(f"the tensor {tensor.name!r}")
        return {name: replace(t, offset=8 + length + t.offset) for name, t in tensors.items()}

    def _parse(self, header: Mapping[str, Any]) -> dict[str, TensorInfo]:
        return {name: self._entry(name, header[name]) for name in header if name != "__metadata__"}

    def _entry(self, name: str, entry: Any) -> TensorInfo:
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [first, end]} if (
                dtype.isidentifier()
                and len(shape) <= 8
                and all(type(number) is int and number >= 0 for number in (*shape, first, end))
                and first <= end
            ):
                # Other types are refused later, and only if the model needs such a tensor.
                format = _READABLE.get(dtype, Format(dtype, -1, 1, 0))
                if dtype in _READABLE and math.prod(shape) * format.block_bytes != end - first:
                    raise self._damaged(f"the size of the tensor {name!r} contradicts its shape")
                return TensorInfo(name, tuple(shape) or (1,), format, first, end - first)
        raise self._damaged(f"the tensor {name!r} has no valid type, shape and offsets")

    def _read(self, name: str, first: int, count: int) -> Rows:
        tensor = self._stored[name]
        offset = tensor.offset + first * tensor.row_bytes
        rows = self._bytes(offset, count * tensor.row_bytes, f"the tensor {name!r}")
        return rows.reshape(count, tensor.row_bytes)

    def _bytes(self, offset: int, size: int, place: str) -> Rows:
        data = np.empty(size, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                filled = file.readinto(data.data)
        except OSError as error:
            raise StorageError(f"Could not read {self.path}: {error.strerror}.") from error
        if filled != size:
            raise self._cut_off(place)
        return data

    def _damaged(self, fault: str) -> FormatError:
        return FormatError(f"{self.path} is damaged: {fault}. {_AGAIN}")

    def _cut_off(self, place: str) -> FormatError:
        return FormatError(f"{self.path} is cut off: it ends before the end of {place}. {_AGAIN}")
