"""A model in GGUF's terms, wherever it comes from, known in full before any weight is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fucina.errors import FormatError, InputError, UnsupportedError
from fucina.llm.compiler.graph import Graph
from fucina.llm.families import Tensor, build_graph, check_model_type, convert_checkpoint
from fucina.llm.families.fields import Fields
from fucina.llm.families.tensors import Rows
from fucina.llm.gguf import GgufFile, read_gguf
from fucina.llm.sources import hub_gguf, quantised
from fucina.llm.sources.downloads import Download, fetch_missing, missing_bytes
from fucina.llm.sources.json_files import read_json
from fucina.llm.sources.location import (
    Folder,
    Gguf,
    GgufPath,
    HubGguf,
    HubId,
    Location,
    SourceName,
    at_revision,
    locate,
)
from fucina.llm.sources.shards import Shard
from fucina.llm.sources.version import require_known_version
from fucina.llm.text import TOKENIZER_FILES, Tokenizer, keys, tokenizer_metadata
from fucina.storage import require_disk

if TYPE_CHECKING:
    from fucina.llm.sources.hub import Snapshot

_CONFIG = "config.json"
_GENERATION = "generation_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
SMALL_FILES = tuple(sorted({_CONFIG, _GENERATION, _INDEX, *TOKENIZER_FILES}))
"""The files of a checkpoint that fucina reads, other than its weights."""

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


@dataclass(frozen=True)
class Source:
    """`tensors` can be read, and `files` all exist, once the `downloads` have been fetched."""

    name: str
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    graph: Graph
    files: dict[str, Path]
    downloads: tuple[Download, ...] = ()

    def fetch(self) -> None:
        fetch_missing(self.name, self.downloads)


def open_source(location: Location) -> Source:
    """Read and check everything about a model but its weights."""
    match location:
        case GgufPath(path):
            return _gguf_source(str(path), read_gguf(path), ())
        case HubGguf():
            return _gguf_source(str(location), *hub_gguf.find(location))
        case Folder(path):
            return _open_checkpoint(str(path), path, None)
        case HubId():
            snapshot = _snapshot(location, SMALL_FILES)
            return _open_checkpoint(str(location), snapshot.folder, snapshot)


def gguf_header(location: Gguf) -> GgufFile:
    """Return a GGUF file's header. Of a file on the hub, this fetches no more than that."""
    if isinstance(location, GgufPath):
        return read_gguf(location.path)
    return hub_gguf.find(location)[0]


def fetch_gguf(location: Gguf, admit: Callable[[Source], None] | None = None) -> GgufFile:
    """Return a GGUF file whose tensors can be read.

    One that is to be run comes with `admit`, which may refuse it before a download.
    """
    if isinstance(location, GgufPath):
        return read_gguf(location.path)
    file, downloads = hub_gguf.find(location)
    if not downloads:
        return file
    source = _gguf_source(str(location), file, downloads)
    if admit is not None:
        admit(source)
        if keys.has_tokenizer(file.metadata):
            Tokenizer(file.metadata)  # It refuses one that is not supported.
    require_disk(file.path, missing_bytes(downloads))
    source.fetch()
    return read_gguf(file.path)


def load_tokenizer(source: SourceName, *, revision: str | None = None) -> Tokenizer:
    """Return the tokenizer of a hub id, a checkpoint's folder or a GGUF file, without weights."""
    match location := locate(at_revision(source, revision)):
        case GgufPath() | HubGguf():
            file = gguf_header(location)
            require_known_version(file.metadata, str(file.path))
            return Tokenizer(file.metadata)
        case Folder(path):
            folder = path
        case HubId():
            folder = _snapshot(location, TOKENIZER_FILES).folder
    metadata = tokenizer_metadata(folder)
    if not keys.has_tokenizer(metadata):
        raise InputError(f"There is no tokenizer.json in {source}.")
    return Tokenizer(metadata)


def _snapshot(location: HubId, names: Sequence[str]) -> "Snapshot":
    from fucina.llm.sources import hub

    snapshot = hub.snapshot(location.repository, location.revision, names)
    if not any((snapshot.folder / name).exists() for name in names):
        raise _no_checkpoint(snapshot)
    return snapshot


def _no_checkpoint(snapshot: "Snapshot") -> UnsupportedError:
    mend = hub_gguf.advice(snapshot.repository, snapshot.names()) or "Nor has it a GGUF file."
    return UnsupportedError(f"{snapshot.repository} is not a checkpoint. {mend}")


def _gguf_source(name: str, file: GgufFile, downloads: tuple[Download, ...]) -> Source:
    require_known_version(file.metadata, name)
    graph = build_graph(file.metadata, file.tensors, name)
    # A header that came ahead of its file cannot read rows, so it is read again once there are any.
    fetched = cache(lambda: read_gguf(file.path) if downloads else file)

    def read(tensor: str, first: int, count: int) -> Rows:
        return fetched().read_rows(tensor, first, count)

    tensors = {
        key: Tensor(key, info.shape, info.format, partial(read, key))
        for key, info in file.tensors.items()
    }
    # The files' names stay out, so that renaming a source does not change what it compiles to.
    first, *others = file.paths
    files = {"model.gguf": first} | {f"model-{n}.gguf": path for n, path in enumerate(others, 2)}
    return Source(name, file.typed_metadata(), tensors, graph, files, downloads)


def _open_checkpoint(name: str, folder: Path, snapshot: "Snapshot | None") -> Source:
    if not (folder / _CONFIG).is_file():
        if snapshot is not None:
            raise _no_checkpoint(snapshot)
        ggufs = sorted(folder.glob("*.gguf"))
        mend = f"Give a file instead, such as {ggufs[0]}." if ggufs else "Give the folder that has."
        raise InputError(f"{name} is not a checkpoint: it has no {_CONFIG}. {mend}")
    origin = f"{name}/{_CONFIG}"
    config, quantisation = quantised.take_settings(read_json(folder / _CONFIG), origin)
    check_model_type(config, origin)

    shards = _shard_names(name, folder, snapshot)
    stored, downloads = _stored_tensors(folder, shards, snapshot)
    stored = quantised.join_scales(stored, quantisation, name)
    metadata, tensors = convert_checkpoint(config, stored, origin)
    graph = build_graph(metadata, tensors, name)
    metadata |= _sampling_defaults(folder / _GENERATION)
    metadata |= tokenizer_metadata(folder, graph.vocabulary)
    small = [file for file in SMALL_FILES if (folder / file).is_file()]
    files = {file: folder / file for file in small + shards}
    return Source(name, metadata, tensors, graph, files, downloads)


def _shard_names(name: str, folder: Path, snapshot: "Snapshot | None") -> list[str]:
    if (folder / _WEIGHTS).exists():
        return [_WEIGHTS]
    if not (folder / _INDEX).exists():
        names = [] if snapshot is None else snapshot.names()
        if _WEIGHTS in names:
            return [_WEIGHTS]
        if snapshot is not None and hub_gguf.advice(name, names):
            raise _no_checkpoint(snapshot)
        raise UnsupportedError(
            f"{name} has neither {_WEIGHTS} nor {_INDEX}. fucina reads weights as safetensors "
            "only; transformers' save_pretrained converts other kinds."
        )
    index = Fields(read_json(folder / _INDEX), str(folder / _INDEX))
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(map(_is_shard, shards.values())):
        raise index.invalid("weight_map", "a map from tensors to .safetensors files beside it")
    return sorted(set(shards.values()))


def _is_shard(name: object) -> bool:
    return (
        isinstance(name, str)
        and name.isprintable()
        and name.endswith(".safetensors")
        and Path(name).name == name
    )


def _stored_tensors(
    folder: Path, shards: list[str], snapshot: "Snapshot | None"
) -> tuple[dict[str, Tensor], tuple[Download, ...]]:
    tensors: dict[str, Tensor] = {}
    downloads = []
    for name in shards:
        path, header = folder / name, None
        if snapshot is not None and not path.exists():
            header = snapshot.header(name)
            nbytes = max((entry["data_offsets"][1] for entry in header.values()), default=0)
            downloads.append(Download(path, nbytes, partial(snapshot.fetch, name)))
        found = Shard(path).tensors(header)
        if twice := sorted(found.keys() & tensors.keys()):
            raise FormatError(f"{path} has the tensor {twice[0]!r}, and so has another shard.")
        tensors |= found
    return tensors, tuple(downloads)


def _sampling_defaults(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    config = Fields(read_json(path), str(path))
    defaults: dict[str, Any] = {}
    for name, key in _SAMPLING.items():
        value = config.get(name)
        if value is None:
            continue
        # Some tools write a top_k of -1 for no limit, where GGUF has 0.
        value = 0 if name == "top_k" and value == -1 else value
        limit = 1 if name in ("top_p", "min_p") else 2**30
        if type(value) not in (int, float) or not 0 <= value <= limit:
            raise config.invalid(name, f"a number from 0 to {limit:,}")
        defaults[f"general.sampling.{key}"] = np.int32(value) if name == "top_k" else float(value)
    if not config.flag("do_sample", True):
        defaults["general.sampling.temp"] = 0.0
    elif config.get("do_sample"):
        defaults.setdefault("general.sampling.temp", 1.0)
    return defaults
