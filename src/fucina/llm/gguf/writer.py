"""Writes GGUF files, a few rows at a time, so that one appears whole or not at all."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fucina.llm.gguf import layout
from fucina.llm.gguf.layout import Metadata, TensorInfo
from fucina.storage import atomic_write

_KINDS = {dtype: kind for kind, dtype in layout.NUMBERS.items()}


def write_gguf(
    path: Path,
    metadata: Metadata,
    tensors: Mapping[str, TensorInfo],
    contents: Callable[[TensorInfo], Iterable[NDArray[Any]]],
    amend: Callable[[], Metadata] | None = None,
) -> None:
    """Write `tensors`, as `lay_out` placed them; `contents` yields each one's bytes in pieces.

    A Python int is stored as uint32 and a float as float32; NumPy values keep their types.
    `amend` is called after the last tensor, for values that depend on the contents. Each must take
    as many bytes as the value in `metadata` that it replaces.
    """
    if metadata.get(layout.ALIGNMENT_KEY, layout.ALIGNMENT) != layout.ALIGNMENT:
        raise ValueError(f"tensors are always aligned to {layout.ALIGNMENT} bytes")
    header = encode_header(metadata, tensors)
    with atomic_write(path) as file:
        file.write(header)
        for tensor in tensors.values():
            if file.tell() != len(header) + tensor.offset:
                raise ValueError(f"{tensor.name} is not where lay_out would place it")
            written = sum(file.write(np.ascontiguousarray(part).data) for part in contents(tensor))
            if written != tensor.nbytes:
                raise ValueError(f"{tensor.name} got {written} bytes of {tensor.nbytes}")
            file.write(bytes(layout.aligned(written) - written))
        if amend is not None:
            amended = encode_header({**metadata, **amend()}, tensors)
            if len(amended) != len(header):
                raise ValueError("the amended metadata has another size")
            file.seek(0)
            file.write(amended)


def gguf_size(metadata: Metadata, tensors: Mapping[str, TensorInfo]) -> int:
    """Return the size of the file that `write_gguf` would write."""
    data = sum(layout.aligned(tensor.nbytes) for tensor in tensors.values())
    return len(encode_header(metadata, tensors)) + data


def encode_header(metadata: Metadata, tensors: Mapping[str, TensorInfo]) -> bytes:
    """Return all that comes before the first tensor."""
    header = bytearray(layout.MAGIC)
    header += struct.pack("<IQQ", layout.VERSION, len(tensors), len(metadata))
    for key, value in metadata.items():
        header += _string(key) + _value(value)
    for tensor in tensors.values():
        rank = len(tensor.shape)
        header += _string(tensor.name) + struct.pack(f"<I{rank}Q", rank, *reversed(tensor.shape))
        header += struct.pack("<IQ", tensor.format.ggml_type, tensor.offset)
    return bytes(header).ljust(layout.aligned(len(header)), b"\0")


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", layout.STRING) + _string(value)
    if isinstance(value, bool | int | float | np.generic):
        number = _typed(value)
        return struct.pack("<I", _KINDS[number.dtype]) + number.tobytes()
    if not isinstance(value, np.ndarray) and all(map(isinstance, value, repeat(str))):
        return struct.pack("<IIQ", layout.ARRAY, layout.STRING, len(value)) + _strings(value)
    array = value if isinstance(value, np.ndarray) else np.array([_typed(item) for item in value])
    return struct.pack("<IIQ", layout.ARRAY, _KINDS[array.dtype], array.size) + array.tobytes()


def _typed(number: float | np.generic) -> np.generic:
    if isinstance(number, np.generic):
        return number
    if isinstance(number, bool):
        return np.bool_(number)
    return np.uint32(number) if isinstance(number, int) else np.float32(number)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return len(encoded).to_bytes(8, "little") + encoded


def _strings(texts: Sequence[str]) -> bytes:
    """Vocabularies make this nearly all of a header's time, so it makes no call for each."""
    encoded = list(map(str.encode, texts))
    pieces = encoded * 2
    pieces[::2], pieces[1::2] = map(struct.Struct("<Q").pack, map(len, encoded)), encoded
    return b"".join(pieces)
