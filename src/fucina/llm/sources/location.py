"""Decides what a model's name stands for. It opens no model and calls no hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from fucina.errors import InputError, StorageError
from fucina.llm.sources import registry

SourceName = str | os.PathLike[str]

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")
_CHOICES = "Give a hub id (owner/name), a checkpoint's folder, a .gguf file or a registered name."


@dataclass(frozen=True)
class HubId:
    repository: str


@dataclass(frozen=True)
class Folder:
    path: Path


@dataclass(frozen=True)
class GgufPath:
    path: Path


Location = HubId | Folder | GgufPath


def locate(source: SourceName) -> Location:
    """Take a name as a registered one; else as a file or folder that exists; else as a hub id."""
    if entry := registry.find(source):
        try:
            return _locate(entry.source)
        except InputError as error:
            raise InputError(f"{source} is registered as {entry.source}. {error}") from None
    return _locate(source)


def lasting_name(source: SourceName) -> str:
    """Return a name that stands for the same model in any working folder."""
    location = None if registry.find(source) else _locate(source)
    return str(location.path if isinstance(location, Folder | GgufPath) else source)


def _locate(source: SourceName) -> Location:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise InputError(f"{source!r} is not the name of a model. {_CHOICES}")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    if is_folder:
        return Folder(path.absolute())
    if exists and path.suffix in (".safetensors", ".json"):
        raise InputError(f"{path} is one file of a checkpoint. Give its folder, {path.parent}.")
    if exists:
        return GgufPath(path.absolute())
    if isinstance(source, str) and _HUB_ID.fullmatch(name) and not name.endswith(_FILE_SUFFIXES):
        return HubId(name)
    raise InputError(f"There is no file or folder {name!r}. {_CHOICES}")
