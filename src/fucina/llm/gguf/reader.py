"""Reads GGUF headers, and checks each claim of one against the file before acting on it."""

import mmap
import os
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fucina.errors import FormatError, StorageError, UnsupportedError
from fucina.llm.formats import FORMATS, Format
from fucina.llm.gguf import layout
from fucina.llm.gguf.layout import TensorInfo
from fucina.sizes import format_bytes

# Each limit is several times what the largest published models need.
MAX_HEADER_BYTES = 128 * 2**20
MAX_KEYS = 2**14
MAX_TENSORS = 2**16
MAX_STRINGS = 2**22  # in all arrays together
MAX_NAME_BYTES = 2**10
MAX_DIMENSIONS = 4
MAX_PARTS = 2**10

_RUNNABLE = {format.ggml_type: format for format in FORMATS.values()}
_PART = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf", re.DOTALL)
_FIRST_FETCH = 2**20
_AGAIN = "Download or compile it again."


@dataclass(frozen=True, eq=False)
class GgufFile:
    """The header of a GGUF file. It holds no file open, and no weights.

    `stamp` is the size and the modification time (ns) that the file had when it was read. A model
    that is split over several files has their total size, and `homes` gives each tensor's file.
    """

    path: Path
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, TensorInfo] = field(repr=False)
    stamp: tuple[int, int]
    number_types: dict[str, np.dtype[Any]] = field(repr=False)
    homes: Mapping[str, "GgufFile"] = field(default_factory=dict, repr=False)

    @property
    def paths(self) -> list[Path]:
        return sorted({self.path, *(part.path for part in self.homes.values())})

    def read_rows(self, name: str, first: int, count: int) -> NDArray[np.uint8]:
        """Return `count` stored rows of a tensor, as [count, row_bytes]."""
        if self.homes:
            return self.homes[name].read_rows(name, first, count)
        tensor = self.tensors[name]
        if not 0 <= first <= first + count <= tensor.rows:
            raise IndexError(f"{name} has {tensor.rows} rows, not {first} to {first + count}")
        rows = np.empty((count, tensor.row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(tensor.offset + first * tensor.row_bytes)
                filled = file.readinto(rows.reshape(-1).data)
                unchanged = _stamp(file.fileno()) == self.stamp
        except OSError as error:
            raise StorageError(f"Could not read {self.path}: {error.strerror}.") from error
        if filled != rows.nbytes or not unchanged:
            raise StorageError(f"{self.path} changed while {name!r} was being read. Try again.")
        return rows

    def typed_metadata(self) -> dict[str, Any]:
        """Return the metadata with each number in its stored type, as a copy must write it."""
        numbers = {key: kind.type(self.metadata[key]) for key, kind in self.number_types.items()}
        return self.metadata | numbers


def read_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Read and check the header of a GGUF file, or those of all parts if it is one of several."""
    return join_parts(Path(path).absolute(), read_part)


def part_names(name: str) -> list[str]:
    """Return the names of all the files that one is a part of, going by its name alone."""
    if not (match := _PART.fullmatch(name)) or not 0 < int(match[2]) <= MAX_PARTS:
        return [name]
    return [f"{match[1]}-{n:05}-of-{match[2]}.gguf" for n in range(1, int(match[2]) + 1)]


def join_parts(path: Path, read: Callable[[Path], GgufFile]) -> GgufFile:
    """Return the model that `path` holds, or holds a part of. `read` gives one file's header."""
    given = read(path)
    count = _split_key(given, "count")
    if count < 2:
        return given
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise FormatError(
            f"{path} is one of {count:,} parts of a model. They must lie in one folder, with names "
            f"such as model-00001-of-{count:05}.gguf, and be at most {MAX_PARTS:,}."
        )
    parts = [given if each == path else read(each) for each in paths]
    homes: dict[str, GgufFile] = {}
    for number, part in enumerate(parts):
        if (_split_key(part, "no"), _split_key(part, "count")) != (number, count):
            raise FormatError(f"{part.path} is not part {number + 1} of {count}. {_AGAIN}")
        if twice := sorted(part.tensors.keys() & homes.keys()):
            raise FormatError(f"{part.path} has the tensor {twice[0]!r}, and so has another part.")
        homes |= dict.fromkeys(part.tensors, part)
    if any(_split_key(part, "tensors.count") != len(homes) for part in parts):
        raise FormatError(f"The parts beside {path} are not all of one model. {_AGAIN}")
    first = parts[0]
    keys = [key for key in first.metadata if not key.startswith("split.")]
    return GgufFile(
        first.path,
        {key: first.metadata[key] for key in keys},
        {name: part.tensors[name] for name, part in homes.items()},
        (sum(part.stamp[0] for part in parts), max(part.stamp[1] for part in parts)),
        {key: first.number_types[key] for key in keys if key in first.number_types},
        homes,
    )


def read_remote(path: Path, size: int, fetch: Callable[[int, int], bytes]) -> GgufFile:
    """Read the header of a file that is not yet at `path`. `fetch` gives a range of its bytes."""
    data, wanted = b"", _FIRST_FETCH
    while True:
        if (end := min(wanted, size, MAX_HEADER_BYTES)) > len(data):
            data += fetch(len(data), end)
        _require_magic(path, data[:64])
        parser = _Parser(path, data, size)
        try:
            return GgufFile(path, *parser.header(), (size, 0), parser.number_types)
        except _NotFetchedError:
            wanted *= 4


def read_part(path: Path) -> GgufFile:
    """Read the header of one file, whether or not it is a whole model."""
    if path.exists() and not path.is_file():
        raise FormatError(f"{path} is not a GGUF file: it is a folder, a pipe or a device.")
    try:
        with path.open("rb") as file:
            _require_magic(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                parser = _Parser(path, data, len(data))
                metadata, tensors = parser.header()
            return GgufFile(path, metadata, tensors, _stamp(file.fileno()), parser.number_types)
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error


class _NotFetchedError(Exception):
    pass


def _split_key(file: GgufFile, name: str) -> int:
    value = file.metadata.get(f"split.{name}", 0)
    if type(value) is not int:
        raise FormatError(f"{file.path} is damaged: 'split.{name}' is not a number. {_AGAIN}")
    return value


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _require_magic(path: Path, start: bytes) -> None:
    if start.startswith(layout.MAGIC):
        return
    if layout.MAGIC.startswith(start):
        raise FormatError(f"{path} is {'cut off' if start else 'empty'}. {_AGAIN}")
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if start.lstrip().startswith(b"<"):
        raise FormatError(f"{path} is a web page, not a GGUF file. Download the file itself.")
    raise FormatError(f"{path} is not a GGUF file. Give a .gguf file or a checkpoint's folder.")


def _format(ggml_type: int) -> Format:
    """Describe any tensor type, so that a file which fucina cannot run can still be inspected."""
    if ggml_type in _RUNNABLE:
        return _RUNNABLE[ggml_type]
    from gguf.constants import GGML_QUANT_SIZES

    for kind, (block_size, block_bytes) in GGML_QUANT_SIZES.items():
        if kind == ggml_type:
            return Format(kind.name, ggml_type, block_size, block_bytes)
    return Format(f"type {ggml_type}", ggml_type, 1, 0)


class _Parser:
    """A cursor over a header. `place` says what it is reading, for messages."""

    def __init__(self, path: Path, data: mmap.mmap | bytes, size: int) -> None:
        self.path = path
        self.data = data
        self.size = size  # of the file, of which `data` may be only the start
        self.position = len(layout.MAGIC)
        self.place = "the header"
        self.strings_left = MAX_STRINGS
        self.number_types: dict[str, np.dtype[Any]] = {}

    def header(self) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
        self.version()
        tensor_count = self.count("tensors", MAX_TENSORS)
        key_count = self.count("keys", MAX_KEYS)
        metadata: dict[str, Any] = {}
        for index in range(key_count):
            key = self.name("key", index)
            if key in metadata:
                raise self.damaged("appears twice")
            metadata[key] = self.value(key)
        tensors: dict[str, TensorInfo] = {}
        for index in range(tensor_count):
            name = self.name("tensor", index)
            if name in tensors:
                raise self.damaged("appears twice")
            tensors[name] = self.tensor(name)
        alignment = metadata.get(layout.ALIGNMENT_KEY, layout.ALIGNMENT)
        return metadata, self.locate(tensors, alignment)

    def version(self) -> None:
        version = self.integer(4)
        if version and version % 2**16 == 0:
            raise UnsupportedError(f"{self.path} is big-endian; fucina reads little-endian GGUF.")
        if version not in (2, layout.VERSION):
            raise UnsupportedError(
                f"{self.path} is GGUF version {version}; fucina reads versions 2 and 3."
            )

    def value(self, key: str) -> Any:
        kind = self.integer(4)
        if kind == layout.STRING:
            return self.text(self.integer(8))
        if kind != layout.ARRAY:
            number = self.numbers(kind, 1)
            self.number_types[key] = number.dtype
            return number.item()
        kind = self.integer(4)
        if kind == layout.ARRAY:
            raise self.damaged("is an array of arrays, which no model uses")
        if kind == layout.STRING:
            return self.strings(self.count("strings", self.strings_left))
        return self.numbers(kind, self.integer(8))

    def numbers(self, kind: int, count: int) -> NDArray[Any]:
        if kind not in layout.NUMBERS:
            raise self.damaged(f"has the unknown value type {kind}")
        dtype = layout.NUMBERS[kind]
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def strings(self, count: int) -> list[str]:
        # Vocabularies make this loop nearly all of a header's time, so it does not call `take`.
        self.require(8 * count)
        self.strings_left -= count
        data, position, limit = self.data, self.position, min(len(self.data), MAX_HEADER_BYTES)
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        try:
            for _ in range(count):
                start = position + 8
                position = start + length_at(data, position)[0] if start <= limit else start
                if position > limit:
                    self.require(position - self.position)
                strings.append(data[start:position].decode())
        except UnicodeDecodeError:
            raise self.damaged(f"is not UTF-8 at element {len(strings)}") from None
        self.position = position
        return strings

    def tensor(self, name: str) -> TensorInfo:
        dimensions = self.integer(4)
        if dimensions > MAX_DIMENSIONS:
            raise self.damaged(f"claims {dimensions:,} dimensions; the limit is {MAX_DIMENSIONS}")
        shape = tuple(reversed([self.integer(8) for _ in range(dimensions)])) or (1,)
        format = _format(self.integer(4))
        if 0 in shape:
            raise self.damaged(f"has the empty shape {list(shape)}")
        if shape[-1] % format.block_size:
            raise self.damaged(f"has rows of {shape[-1]:,}, which do not fill blocks of {format}")
        return TensorInfo(name, shape, format, self.integer(8), layout.stored_bytes(shape, format))

    def locate(self, tensors: dict[str, TensorInfo], alignment: object) -> dict[str, TensorInfo]:
        """Check that the tensors lie apart inside the file, and make their offsets absolute."""
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            self.place = f"the key {layout.ALIGNMENT_KEY!r}"
            raise self.damaged("is not a power of two")
        start = layout.aligned(self.position, alignment)
        end, previous = 0, ""
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
            self.place = f"the tensor {tensor.name!r}"
            if tensor.offset % alignment:
                raise self.damaged(f"does not start at a multiple of {alignment} bytes")
            if tensor.offset < end:
                raise self.damaged(f"overlaps {previous!r}")
            end, previous = tensor.offset + tensor.nbytes, tensor.name
            if start + end > self.size:
                raise self.cut_off(start + end)
        return {name: replace(info, offset=start + info.offset) for name, info in tensors.items()}

    def name(self, kind: str, index: int) -> str:
        self.place = f"the name of {kind} {index}"
        name = self.text(self.count("bytes", MAX_NAME_BYTES))
        self.place = f"the {kind} {name!r}"
        return name

    def text(self, length: int) -> str:
        try:
            return self.take(length).decode()
        except UnicodeDecodeError:
            raise self.damaged("is not UTF-8") from None

    def count(self, things: str, limit: int) -> int:
        count = self.integer(8)
        if count > limit:
            raise self.damaged(f"claims {count:,} {things}; the limit is {limit:,}")
        return count

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def take(self, size: int) -> bytes:
        self.require(size)
        self.position += size
        return self.data[self.position - size : self.position]

    def require(self, size: int) -> None:
        end = self.position + size
        if end > MAX_HEADER_BYTES:
            limit = format_bytes(MAX_HEADER_BYTES)
            raise self.damaged(f"claims {format_bytes(size)}; a header's limit is {limit}")
        if end > self.size:
            raise self.cut_off(end)
        if end > len(self.data):
            raise _NotFetchedError

    def damaged(self, fault: str) -> FormatError:
        return FormatError(f"{self.path} is damaged: {self.place} {fault}. {_AGAIN}")

    def cut_off(self, end: int) -> FormatError:
        return FormatError(
            f"{self.path} is cut off or damaged: {self.place} ends at byte {end:,}, "
            f"but the file has {self.size:,}. {_AGAIN}"
        )
