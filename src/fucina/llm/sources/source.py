"""A model in GGUF's terms, wherever it comes from, known in full before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fucina.errors import FormatError, InputError, UnsupportedError
from fucina.llm.compiler.graph import Graph
from fucina.llm.families import Tensor, build_graph, check_model_type, convert_checkpoint
from fucina.llm.families.fields import Fields
from fucina.llm.gguf import read_gguf
from fucina.llm.sources.json_files import read_json
from fucina.llm.sources.location import Folder, GgufPath, HubId, Location, SourceName, locate
from fucina.llm.sources.shards import Shard
from fucina.llm.text import TOKENIZER_FILES, Tokenizer, tokenizer_metadata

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
class Download:
    path: Path
    nbytes: int
    fetch: Callable[[], None]


@dataclass(frozen=True)
class Source:
    """`tensors` can be read, and `files` all exist, once the `downloads` have been fetched."""

    name: str
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    graph: Graph
    files: dict[str, Path]
    downloads: tuple[Download, ...] = ()


def open_source(location: Location) -> Source:
    """Read and check everything about a model but its weights."""
    match location:
        case GgufPath(path):
            return _open_gguf(path)
        case Folder(path):
            return _open_checkpoint(str(path), path, None)
        case HubId(repository):
            from fucina.llm.sources import hub

            snapshot = hub.snapshot(repository, SMALL_FILES)
            return _open_checkpoint(repository, snapshot.folder, snapshot)


def load_tokenizer(source: SourceName) -> Tokenizer:
    """Return the tokenizer of a hub id, a checkpoint's folder or a GGUF file, without weights."""
    match locate(source):
        case GgufPath(path):
            return Tokenizer.from_metadata(read_gguf(path).metadata)
        case Folder(path):
            return Tokenizer.from_folder(path)
        case HubId(repository):
            from fucina.llm.sources import hub

            return Tokenizer.from_folder(hub.snapshot(repository, TOKENIZER_FILES).folder)


def _open_gguf(path: Path) -> Source:
    file = read_gguf(path)
    graph = build_graph(file.metadata, file.tensors, str(path))
    tensors = {name: Tensor.in_file(file, name) for name in file.tensors}
    # The file's name stays out, so that renaming a source does not change what it compiles to.
    return Source(str(path), file.typed_metadata(), tensors, graph, {"model.gguf": path})


def _open_checkpoint(name: str, folder: Path, snapshot: "Snapshot | None") -> Source:
    if not (folder / _CONFIG).is_file():
        ggufs = sorted(folder.glob("*.gguf"))
        mend = f"Give a file instead, such as {ggufs[0]}." if ggufs else "Give the folder that has."
        raise InputError(f"{name} is not a checkpoint: it has no {_CONFIG}. {mend}")
    config, origin = read_json(folder / _CONFIG), f"{name}/{_CONFIG}"
    check_model_type(config, origin)

    shards = _shard_names(name, folder, snapshot)
    stored, downloads = _stored_tensors(folder, shards, snapshot)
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
        if snapshot is not None and snapshot.has(_WEIGHTS):
            return [_WEIGHTS]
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
