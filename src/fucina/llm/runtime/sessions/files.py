"""Saved sessions: one JSON file each, which needs no model to be read."""

import hashlib
import json
import os
import re
import reprlib
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fucina.errors import (
    CapacityError,
    ConflictError,
    FormatError,
    InputError,
    StorageError,
    UnsupportedError,
)
from fucina.llm.runtime.sessions.conversation import Conversation
from fucina.sizes import format_bytes
from fucina.storage import atomic_write, cache_dir, data_dir, locked, make_private

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 * 2**20
MAX_NAME_LENGTH = 60

_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Saved:
    model: str
    """The name that the model was loaded by."""
    saved_at: str
    revision: str
    """New at each save, so that a writer can tell whether another has come between."""
    conversation: Conversation


def checked_name(name: object) -> str:
    """Return a name that is one plain file name on every system."""
    text = unicodedata.normalize("NFC", name) if isinstance(name, str) else ""
    if not (
        0 < len(text) <= MAX_NAME_LENGTH
        and all(unicodedata.category(c)[0] in "LMN" or c in "_-. " for c in text)
        and text[0] not in "-. "
        and text[-1] not in ". "
        and not _WINDOWS_DEVICES.fullmatch(text)
    ):
        raise InputError(
            f"{reprlib.repr(name)} cannot name a session. Use up to {MAX_NAME_LENGTH} letters and "
            "digits, with '_', '-', '.' or spaces between them, and no name of a Windows device."
        )
    return text


def session_path(name: str) -> Path:
    return data_dir("sessions") / f"{checked_name(name)}.json"


def state_path(name: str) -> Path:
    """Return where the session's keys and values are cached."""
    digest = hashlib.sha256(os.fsencode(session_path(name).absolute())).hexdigest()
    return cache_dir("sessions") / f"{digest[:24]}.kv"


def saved_names() -> list[str]:
    names = []
    for path in data_dir("sessions").glob("*.json"):
        with suppress(InputError):
            names.append(checked_name(path.stem))
    return sorted(names)


def read_session(name: str) -> Saved | None:
    path = session_path(name)
    try:
        with path.open("rb") as file:
            data = file.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {format_bytes(MAX_FILE_BYTES)}")
        fields = json.loads(data)
        if not isinstance(fields, dict) or not isinstance(version := fields.get("version"), int):
            raise ValueError("it has no version")
        if version > FORMAT_VERSION:
            raise UnsupportedError(
                f"{path} is a session of version {version}, and this fucina reads up to version "
                f"{FORMAT_VERSION}. Upgrade fucina."
            )
        return _schema().validate_python(fields)
    except (ValueError, RecursionError) as error:
        raise FormatError(
            f"The session {path} is damaged ({_reason(error)}). Mend the file, or delete it with "
            "`fucina sessions remove`."
        ) from error


def write_session(name: str, model: str, conversation: Conversation, over: str | None) -> Saved:
    """Save a session, unless its file has another revision than `over`."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    saved = Saved(model, now, secrets.token_hex(8), conversation)
    fields = {"version": FORMAT_VERSION, **_schema().dump_python(saved)}
    # A path's bytes may not be UTF-8. Python holds those as surrogates, which JSON can escape.
    data = json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace")
    if len(data) > MAX_FILE_BYTES:
        raise CapacityError(
            f"The session would take {format_bytes(len(data))}, and the limit is "
            f"{format_bytes(MAX_FILE_BYTES)}. Rewind it, or start another."
        )
    with _folder_locked():
        if (current := read_session(name)) and current.revision != over:
            raise ConflictError(
                f"Another program saved the session {name!r} at {current.saved_at}. Fork this "
                "one to keep both, or restore the saved one."
            )
        with atomic_write(session_path(name)) as file:
            file.write(data)
    return saved


def fork_session(name: str, saved: Saved, fork: str) -> None:
    """Save a copy under a new name. A cached state is never edited, so a link to it will do."""
    if session_path(fork).exists():
        raise ConflictError(f"There is already a session named {fork!r}.")
    write_session(fork, saved.model, saved.conversation, over=None)
    with suppress(OSError):
        state_path(fork).unlink(missing_ok=True)
        state_path(fork).hardlink_to(state_path(name))


def remove_session(name: str) -> bool:
    """Delete a saved session, and tell whether there was one."""
    path = session_path(name)
    try:
        state_path(name).unlink(missing_ok=True)
        path.unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise StorageError(f"Could not delete {error.filename}: {error.strerror}.") from error
    return True


@contextmanager
def _folder_locked() -> Iterator[None]:
    make_private(data_dir("sessions"))
    with locked(data_dir("sessions") / ".lock"):
        yield


@cache
def _schema() -> TypeAdapter[Saved]:
    return TypeAdapter(Saved)


def _reason(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
