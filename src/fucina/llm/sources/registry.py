"""Short names for models, kept in one JSON file among the user's data."""

import json
import re
import reprlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from fucina.errors import FormatError, InputError, UnsupportedError
from fucina.llm.sources.json_files import read_json
from fucina.storage import atomic_write, data_dir, locked

FORMAT_VERSION = 1

_NAME = re.compile(r"\w[\w.+-]{0,63}(?<!\.gguf)")


@dataclass(frozen=True)
class Entry:
    source: str
    """A hub id, or an absolute path."""
    quant: str | None = None
    """What a checkpoint is compiled to, unless a command says otherwise."""


def entries() -> dict[str, Entry]:
    path = _path()
    if not path.exists():
        return {}
    stored = read_json(path)
    version, models = stored.get("version"), stored.get("models")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UnsupportedError(
            f"{path} is a registry of version {version}, and this fucina reads up to version "
            f"{FORMAT_VERSION}. Upgrade fucina."
        )
    if version != FORMAT_VERSION or not isinstance(models, dict):
        raise FormatError(f'{path} needs a "version" and "models". Mend or delete it.')
    for name, entry in models.items():
        if not _is_entry(entry):
            raise FormatError(f"The model {name!r} in {path} is damaged. Mend or delete it there.")
    return {name: Entry(**entry) for name, entry in sorted(models.items())}


def find(name: object) -> Entry | None:
    """Return what a name is registered for. The registry is read only for what could be one."""
    return entries().get(name) if isinstance(name, str) and _NAME.fullmatch(name) else None


def source_of(name: str) -> str:
    """Return what a name is registered for, or else the name itself."""
    return entry.source if (entry := find(name)) else name


def quant_for(name: object, quant: str | None) -> str | None:
    """Return the format that is asked for, or else the one that the name was registered with."""
    return entry.quant if quant is None and (entry := find(name)) else quant


def require(name: str) -> Entry:
    if (entry := find(name)) is None:
        known = f"The names are {', '.join(names)}." if (names := entries()) else "There are none."
        raise InputError(f"No model is registered as {reprlib.repr(name)}. {known}")
    return entry


def check_new_name(name: str, overwrite: bool = False) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{reprlib.repr(name)} cannot name a model. Use up to 64 letters and digits, with "
            "'_', '-', '+' or '.' between them, and not a file's name."
        )
    if not overwrite and (entry := find(name)):
        raise InputError(f"{name} already stands for {entry.source}. Add --overwrite to change it.")


def register(name: str, entry: Entry, overwrite: bool = False) -> None:
    with locked(_path().with_suffix(".lock")):
        check_new_name(name, overwrite)
        _write(entries() | {name: entry})


def unregister(name: str) -> Entry:
    with locked(_path().with_suffix(".lock")):
        entry = require(name)
        _write({other: kept for other, kept in entries().items() if other != name})
    return entry


def _path() -> Path:
    return data_dir("models.json")


def _is_entry(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("source"), str)
        and entry.keys() <= {field.name for field in fields(Entry)}
        and all(isinstance(value, str | None) for value in entry.values())
    )


def _write(models: dict[str, Entry]) -> None:
    stored = {"version": FORMAT_VERSION, "models": {n: asdict(e) for n, e in models.items()}}
    with atomic_write(_path()) as file:
        file.write(json.dumps(stored, indent=2).encode() + b"\n")
