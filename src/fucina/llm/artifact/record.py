"""The `fucina.*` keys of an artifact: its sources, its plan and its digests (all SHA-256)."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fucina.errors import FormatError
from fucina.llm.gguf import GgufFile, Metadata, TensorInfo, encode_header, lay_out
from fucina.llm.sources.version import FORMAT_VERSION, VERSION_KEY, require_known_version
from fucina.progress import log

NO_DIGEST = "0" * 64
"""Keeps a digest's place in the header, which is written before the tensors."""
UNREACHED = "unreached_experts"
"""Among the keys of a calibration: for each tensor, how many of its experts no token reached."""

_NAMED_EXPERTS = 12
_PREFIX = "fucina.artifact."
_HEADER_DIGEST = f"{_PREFIX}header_digest"
_CALIBRATION = f"{_PREFIX}calibration."
_SOURCE_KEYS = [f"{_PREFIX}source.{column}" for column in ("files", "digests")]
_TENSOR_KEYS = [
    f"{_PREFIX}tensor.{column}" for column in ("names", "formats", "reasons", "digests")
]


@dataclass(frozen=True)
class Entry:
    format: str
    reason: str
    digest: str


@dataclass(frozen=True)
class Record:
    sources: dict[str, str]
    tensors: dict[str, Entry]
    calibration: Mapping[str, Any] = field(default_factory=dict)
    """What guided the rounding, and what was measured after it."""


def recorded(metadata: Metadata, tensors: Mapping[str, TensorInfo], record: Record) -> Metadata:
    """Return `metadata` with `record` in place of any earlier one, and a digest of it all."""
    rows = [(name, e.format, e.reason, e.digest) for name, e in record.tensors.items()]
    keys = without_record(metadata) | {VERSION_KEY: FORMAT_VERSION}
    # Each table is stored by columns.
    keys |= zip(_SOURCE_KEYS, zip(*record.sources.items(), strict=True), strict=True)
    keys |= zip(_TENSOR_KEYS, zip(*rows, strict=True), strict=True)
    keys |= {_CALIBRATION + name: value for name, value in record.calibration.items()}
    return keys | {_HEADER_DIGEST: _header_digest(keys, tensors)}


def report_unreached(tensor: str, missed: Sequence[int], experts: int) -> int:
    """Warn of a tensor's experts that no token reached, and return how many they are."""
    if not missed or experts == 1:
        return 0
    named = ", ".join(map(str, missed[:_NAMED_EXPERTS])) + ", ..." * (len(missed) > _NAMED_EXPERTS)
    log.warning(
        "%s: the text never reached %d of %d experts (%s). They are rounded without calibration.",
        *(tensor, len(missed), experts, named),
    )
    return len(missed)


def without_record(metadata: Metadata) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if not key.startswith(_PREFIX)}


def read_record(file: GgufFile) -> Record | None:
    """Return the record in a file, if it has one. It may be another file's: see `own_record`."""
    require_known_version(file.metadata, str(file.path))
    if not any(key.startswith(_PREFIX) for key in file.metadata):
        return None
    sources, tensors = _table(file, _SOURCE_KEYS), _table(file, _TENSOR_KEYS)
    calibration = {
        key.removeprefix(_CALIBRATION): value
        for key, value in file.typed_metadata().items()
        if key.startswith(_CALIBRATION)
    }
    entries = {row[0]: Entry(*row[1:]) for row in tensors}
    return Record({row[0]: row[1] for row in sources}, entries, calibration)


def own_record(file: GgufFile) -> Record | None:
    """Return the record in a file, unless it has none or has only a copy of its source's."""
    record = read_record(file)
    return None if record is None or _is_inherited(file, record) else record


def _is_inherited(file: GgufFile, record: Record) -> bool:
    """llama.cpp's quantiser copies all keys, so its files carry the record of their source.

    Damage can make one tensor's format differ from the record too. It takes a tool to change
    several, or to change one and also put the tensors in another order, as that quantiser does.
    """
    stated = {name: entry.format for name, entry in record.tensors.items()}
    changed = sum(tensor.format.name != stated.get(name) for name, tensor in file.tensors.items())
    reordered = file.tensors.keys() == stated.keys() and list(file.tensors) != list(stated)
    return changed + reordered > 1


def header_is_intact(file: GgufFile) -> bool:
    metadata = file.typed_metadata()
    stated = metadata.pop(_HEADER_DIGEST, None)
    tensors = lay_out((info.name, info.shape, info.format) for info in file.tensors.values())
    return isinstance(stated, str) and stated == _header_digest(metadata, tensors)


def _header_digest(metadata: Metadata, tensors: Mapping[str, TensorInfo]) -> str:
    return hashlib.sha256(encode_header(metadata, tensors)).hexdigest()


def _table(file: GgufFile, keys: list[str]) -> list[tuple[str, ...]]:
    """Return the rows of a table that is stored as one array of strings for each column."""
    columns = [file.metadata.get(key, "") for key in keys]
    for key, column in zip(keys, columns, strict=True):
        if not isinstance(column, list) or len(column) != len(columns[0]):
            raise FormatError(
                f"{file.path} is damaged: the key {key!r} is missing or does not fit the others. "
                "Compile it again."
            )
    return list(zip(*columns, strict=True))
