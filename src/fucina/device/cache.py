"""The compile cache: one file for each source, headers, constants, flags, compiler and target.

An entry ends with the digest of the bytes before it. Loaders ignore that tail, and it keeps a
file that was cut off or damaged from ever being executed: such an entry is compiled again.
"""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Protocol

from fucina.errors import StorageError
from fucina.storage import atomic_path, cache_dir

_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)
_DIGEST_BYTES = hashlib.sha256().digest_size


class Compiler(Protocol):
    identity: str
    """Its version, flags and target: all that decides a binary, apart from the sources."""
    include_dir: Path
    """The backend's own headers."""
    suffix: str

    def compile(self, text: str, include_dirs: tuple[Path, ...], output: Path) -> None:
        """Compile the unit `text` to `output`. Other files beside `output` are thrown away."""


def locate(compiler: Compiler, source: Path, text: str) -> Path:
    """Return where the binary of the unit `text`, which includes `source`, is kept."""
    folders = (source.parent, compiler.include_dir)
    digest = hashlib.sha256(f"{compiler.identity}\0{text}".encode())
    for name in _INCLUDE.findall(text):
        digest.update(_digest_of_include(name, source.parent, folders))
    return cache_dir("kernels") / f"{source.stem}-{digest.hexdigest()[:32]}{compiler.suffix}"


def holds(path: Path) -> bool:
    """Tell whether a whole entry is at `path`."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def build(compiler: Compiler, source: Path, text: str) -> Path:
    """Return the unit's binary, after compiling and publishing it if the cache has none."""
    path = locate(compiler, source, text)
    if not holds(path):
        try:
            with atomic_path(path) as draft:
                compiler.compile(text, (source.parent, compiler.include_dir), draft)
                binary = draft.read_bytes()
                draft.write_bytes(binary + hashlib.sha256(binary).digest())
        except StorageError:
            # Windows replaces no loaded library, and another process may have been quicker.
            if not holds(path):
                raise
    return path


@cache
def _digest_of_include(name: str, beside: Path, folders: tuple[Path, ...]) -> bytes:
    """Hash the file that `#include "name"` finds, with all that it includes in turn."""
    paths = [folder / name for folder in (beside, *folders)]
    if (path := next((path for path in paths if path.is_file()), None)) is None:
        return b""  # A system header, or one that the compiler will say is missing.
    content = path.read_text(encoding="utf-8")
    digest = hashlib.sha256(content.encode())
    for included in _INCLUDE.findall(content):
        digest.update(_digest_of_include(included, path.parent, folders))
    return digest.digest()
