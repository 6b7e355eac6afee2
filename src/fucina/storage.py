"""Where fucina keeps files, and how it writes them so that a crash leaves no half of one."""

import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fucina.errors import CapacityError, StorageError
from fucina.sizes import format_bytes

_PARTIAL = ".fucina-partial-"
_STARTING_SECONDS = 60
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0)
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def expanded(name: str | os.PathLike[str]) -> Path:
    """Return a path with its leading `~` expanded, or as it is if that names no user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)


def cache_dir(name: str) -> Path:
    """Return the folder for one kind of file that can be made again."""
    if home := os.environ.get("FUCINA_HOME"):
        return expanded(home) / "cache" / name
    import platformdirs

    return platformdirs.user_cache_path("fucina", appauthor=False) / name


def data_dir(name: str) -> Path:
    """Return the place for one kind of the user's own data, which nothing could make again."""
    if home := os.environ.get("FUCINA_HOME"):
        return expanded(home) / name
    import platformdirs

    return platformdirs.user_data_path("fucina", appauthor=False) / name


def make_private(folder: Path) -> None:
    """Create a folder that other users of the machine cannot read."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Could not make {folder}: {error.strerror}.") from error


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Keep other threads and processes that lock `path` out of a block."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
    except OSError as error:
        raise StorageError(f"Could not lock {path}: {error.strerror or error}.") from error
    try:
        yield
    finally:
        lock.release()


def require_disk(path: Path, needed: int) -> None:
    """Refuse, before any work, a file of `needed` bytes that would not fit at `path`."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    clear_abandoned(path.parent)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise CapacityError(
            f"{path} needs {format_bytes(needed)}, but its disk has {format_bytes(free)} free. "
            "Free some space, or choose another place (FUCINA_HOME moves the caches)."
        )


@contextmanager
def workshop(folder: Path) -> Iterator[Path]:
    """Yield a private folder inside `folder`, for files on their way to being published.

    Its owner holds a lock that the system drops when the process dies, however it dies. That is
    how the next writer to `folder` tells abandoned work, which it deletes, from work in progress.
    """
    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    clear_abandoned(folder)
    private = folder / f"{_PARTIAL}{secrets.token_hex(8)}"
    lock_path = private.with_suffix(".lock")
    try:
        with FileLock(lock_path):
            try:
                private.mkdir()
                yield private
            finally:
                shutil.rmtree(private, ignore_errors=True)
    finally:
        with suppress(OSError):
            lock_path.unlink()


def clear_abandoned(folder: Path) -> None:
    """Delete what killed writers left in `folder`."""
    from filelock import FileLock

    for private in {path.with_suffix("") for path in folder.glob(f"{_PARTIAL}*")}:
        lock_path = private.with_suffix(".lock")
        with suppress(OSError):  # filelock's Timeout, for a living owner, is an OSError too.
            # A folder is made only under its lock, so one with a free lock has lost its owner.
            # A lock file alone may belong to a writer that is just about to lock it.
            if private.exists() or time.time() - lock_path.stat().st_mtime > _STARTING_SECONDS:
                with FileLock(lock_path, blocking=False):
                    shutil.rmtree(private, ignore_errors=True)
                lock_path.unlink()


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path. The file written there replaces `path` if the block succeeds."""
    try:
        with workshop(path.parent) as private:
            draft = private / "draft"
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            _replace(draft, path)
    except OSError as error:
        kind = CapacityError if error.errno in _FULL else StorageError
        mend = " FUCINA_HOME moves the caches." if path.is_relative_to(cache_dir("")) else ""
        raise kind(f"Could not write {path}: {error.strerror or error}.{mend}") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that appears at `path` whole, or not at all."""
    with atomic_path(path) as draft, draft.open("wb") as file:
        yield file


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either file open, so it gets time."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(pause)
    draft.replace(path)
