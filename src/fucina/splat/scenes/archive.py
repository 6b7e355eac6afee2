"""Scenes in a `.zip`. They are unpacked into the cache, for as long as the process lasts."""

import atexit
import os
import re
import shutil
import zipfile
import zlib
from contextlib import ExitStack, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from fucina.errors import CapacityError, FormatError, StorageError, UnsupportedError
from fucina.progress import progress
from fucina.sizes import format_bytes
from fucina.storage import cache_dir, require_disk, workshop

MAX_MEMBERS = 200_000
MAX_BYTES = 100 * 10**9
MAX_RATIO = 100
"""Beyond `_ANY_RATIO_BYTES`, an archive may unpack to so many times its size."""
_ANY_RATIO_BYTES = 100 * 10**6
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_LITTER = re.compile(
    r"\..*|__MACOSX|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.md|\.txt)?", re.I
)
"""What may lie beside a scene's folder, and would keep that from being seen as the only one."""


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and os.path.isfile(path)  # noqa: PTH113 (never raises)


def unpacked(path: Path) -> Path:
    """Return the folder that holds an archive's files. Any other path is returned as it is."""
    if not is_archive(path):
        return path
    status = path.stat()
    return _unpacked(path.absolute(), status.st_size, status.st_mtime_ns)


@cache
def _unpacked(path: Path, size: int, _modified: int) -> Path:
    with ExitStack() as cleanup:
        try:
            with zipfile.ZipFile(path) as archive:
                members = _checked_members(path, size, archive.infolist())
                # The folder has the archive's name, so that every later error names it.
                folder = cleanup.enter_context(workshop(cache_dir("scenes"))) / path.name
                require_disk(folder, sum(member.file_size for member in members.values()))
                _extract(archive, members, folder)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
            raise FormatError(f"{path} is cut off or damaged: {error}.") from error
        except OSError as error:
            raise StorageError(f"Could not unpack {path}: {error.strerror or error}.") from error
        atexit.register(cleanup.pop_all().close)
    return folder


def _checked_members(
    path: Path, size: int, listed: list[zipfile.ZipInfo]
) -> dict[tuple[str, ...], zipfile.ZipInfo]:
    """Return the files by the parts of their names, without the folders that hold them all."""
    if len(listed) > MAX_MEMBERS:
        raise CapacityError(f"{path} lists {len(listed):,} files; the limit is {MAX_MEMBERS:,}.")
    # `zipfile` never yields more of a member than its header promises.
    total = sum(member.file_size for member in listed)
    if total > (limit := min(MAX_BYTES, max(MAX_RATIO * size, _ANY_RATIO_BYTES))):
        raise CapacityError(
            f"{path} would unpack to {format_bytes(total)}, and the limit for an archive of its "
            f"size is {format_bytes(limit)}. If you trust it, unpack it yourself."
        )
    members = {}
    for member in listed:
        name = PureWindowsPath(_name(member))  # Either slash separates, and drives are seen.
        if name.anchor or any(not part.strip(". ") or _drive(part) for part in name.parts):
            raise FormatError(f"{path} holds {member.filename!r}, which leads out of its folder.")
        is_litter = any(map(_LITTER.fullmatch, name.parts))
        if is_litter or not name.parts or member.filename.endswith(("/", "\\")):
            continue
        if member.flag_bits & _ENCRYPTED or member.compress_type > zipfile.ZIP_DEFLATED:
            raise UnsupportedError(
                f"{path} is encrypted, or compressed by another method than Deflate. "
                "Unpack it yourself."
            )
        members[name.parts] = member
    levels = zip(*(parts[:-1] for parts in members), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {parts[shared:]: member for parts, member in members.items()}


def _drive(part: str) -> str:
    return PureWindowsPath(part).drive


def _name(member: zipfile.ZipInfo) -> str:
    """The archivers of macOS and Linux write UTF-8 without saying so."""
    if not member.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _extract(
    archive: zipfile.ZipFile, members: dict[tuple[str, ...], zipfile.ZipInfo], folder: Path
) -> None:
    """A link becomes a plain file that holds its target's name."""
    folder.mkdir()
    with progress("Unpacking", len(members)) as advance:
        for parts, member in members.items():
            target = folder.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file)
            advance(1)
