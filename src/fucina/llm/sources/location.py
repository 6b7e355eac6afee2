"""Decides what a model's name stands for. It opens no model and calls no hub."""

import os
import re
import reprlib
from dataclasses import dataclass, replace
from pathlib import Path

from fucina.errors import InputError, StorageError
from fucina.llm.sources import registry
from fucina.storage import expanded

SourceName = str | os.PathLike[str]

_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+-]{0,199}", re.ASCII)
_HUB_NAME = re.compile(
    r"(?P<repository>(\w[\w.-]{0,95}/)?\w[\w.-]{0,95})"
    rf"(@(?P<revision>{_REVISION.pattern}))?(:(?P<file>\w[\w./+ -]{{0,299}}))?",
    re.ASCII,
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")
_CHOICES = (
    "Give a hub id (owner/name, or owner/name:Q4_K_M for a GGUF file there), a checkpoint's "
    "folder, a .gguf file or a registered name."
)


@dataclass(frozen=True)
class HubId:
    repository: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository


@dataclass(frozen=True)
class HubGguf:
    """`owner/repo:Q4_K_M`, where `file` is a quantisation or a file's name."""

    repository: str
    revision: str | None
    file: str

    def __str__(self) -> str:
        return f"{HubId(self.repository, self.revision)}:{self.file}"


@dataclass(frozen=True)
class Folder:
    path: Path


@dataclass(frozen=True)
class GgufPath:
    path: Path


Gguf = GgufPath | HubGguf
Location = HubId | Folder | Gguf


def locate(source: SourceName) -> Location:
    """Take a name as a registered one; else as a file or folder that exists; else as a hub id."""
    if entry := registry.find(source):
        try:
            return _locate(entry.source)
        except InputError as error:
            raise InputError(f"{source} is registered as {entry.source}. {error}") from None
    return _locate(source)


def at_revision(source: SourceName, revision: str | None) -> SourceName:
    """Return the name of a hub model's branch, tag or commit: `owner/name@revision`."""
    if revision is None:
        return source
    if not isinstance(revision, str) or not _REVISION.fullmatch(revision):
        raise InputError(f"{reprlib.repr(revision)} is not the name of a branch, tag or commit.")
    if registry.find(source):
        raise InputError(f"{source} is a registered name. Give the revision when you register it.")
    location = _locate(source)
    if not isinstance(location, HubId | HubGguf):
        raise InputError(f"{source} is a file or folder here. Only a hub id has revisions.")
    if location.revision not in (None, revision):
        raise InputError(f"{source} already names a revision, and not {revision!r}.")
    return str(replace(location, revision=revision))


def lasting_name(source: SourceName) -> str:
    """Return a name that stands for the same model in any working folder."""
    location = None if registry.find(source) else _locate(source)
    return str(location.path if isinstance(location, Folder | GgufPath) else source)


def file_path(name: SourceName) -> Path:
    """Return the path of a file that a user has named, which need not exist."""
    if not isinstance(name, str | os.PathLike) or "\0" in os.fspath(name):
        raise InputError(f"{reprlib.repr(name)} is not the name of a file.")
    return expanded(name)


def _locate(source: SourceName) -> Location:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise InputError(f"{source!r} is not the name of a model. {_CHOICES}")
    path = file_path(name)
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
    match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if match and not match["repository"].endswith(_FILE_SUFFIXES):
        repository, revision, file = match.group("repository", "revision", "file")
        if file is None:
            return HubId(repository, revision)
        if "/" in repository:
            return HubGguf(repository, revision, file)
    raise InputError(f"There is no file or folder {name!r}. {_CHOICES}")
