"""Picks a file, or the parts of one, from a GGUF repository on the hub."""

import hashlib
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from fucina.errors import FormatError, InputError, StorageError
from fucina.llm.gguf import GgufFile, read_gguf
from fucina.llm.gguf.reader import join_parts, part_names, read_part, read_remote
from fucina.llm.sources.downloads import Download
from fucina.llm.sources.location import HubGguf
from fucina.storage import atomic_write, cache_dir

_ENDING = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$")
_QUANT = re.compile(
    r"(?<![a-z0-9])(ud-)?([it]?q[0-9]\w*|b?fp?(16|32)|(mx|nv)fp4\w*)", re.IGNORECASE
)
_NOT_MODELS = ("mmproj", "imatrix.gguf")  # An encoder of images, and a quantiser's statistics.
_MOST_LISTED = 40


def find(location: HubGguf) -> tuple[GgufFile, tuple[Download, ...]]:
    """Return a model's header, and the downloads without which its tensors cannot be read.

    A name keeps standing for the file that it first stood for, and then needs no hub.
    """
    if path := fetched(location):
        return read_gguf(path), ()
    from fucina.llm.sources import hub

    try:
        snapshot, sizes = hub.listing(location.repository, location.revision)
    except StorageError:
        folder = hub.cached_folder(location.repository, location.revision)
        cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
        if len(found := _matches(location.file, cached)) == 1 and _is_whole(folder / found[0]):
            return read_gguf(folder / found[0]), ()
        raise

    downloads: list[Download] = []

    def header(path: Path) -> GgufFile:
        name = path.relative_to(snapshot.folder).as_posix()
        if name not in sizes:
            raise FormatError(f"{location.repository} lacks {name}, a part of its model.")
        if path.exists():
            return read_part(path)
        downloads.append(Download(path, sizes[name], partial(snapshot.fetch, name)))
        return read_remote(path, sizes[name], partial(snapshot.read, name))

    file = join_parts(snapshot.folder / _choose(location, sizes), header)
    with suppress(StorageError), atomic_write(_note(location)) as note:
        note.write(os.fsencode(file.path))
    return (file, tuple(downloads)) if downloads else (read_gguf(file.path), ())


def fetched(location: HubGguf) -> Path | None:
    """Return the file that a name stands for, if it has been downloaded whole."""
    with suppress(OSError, ValueError):
        if _is_whole(path := Path(os.fsdecode(_note(location).read_bytes()))):
            return path
    return None


def advice(repository: str, names: Collection[str]) -> str:
    """Say how to name one of the models among a repository's files, if it has any."""
    models = _models(names)
    labels = sorted({_label(name, models) for name in models[:1000]})
    if not labels:
        return ""
    example = "Q4_K_M" if "Q4_K_M" in labels else labels[0]
    return f"Name one of its GGUF files, as in {repository}:{example}. It has {_listed(labels)}."


def _choose(location: HubGguf, names: Collection[str]) -> str:
    match _matches(location.file, names):
        case [name]:
            return name
        case []:
            mend = advice(location.repository, names) or "It has no GGUF file; leave out the colon."
            raise InputError(f"{location.repository} has no {location.file!r}. {mend}")
        case several:
            raise InputError(
                f"{location.repository} has several files for {location.file!r}. "
                f"Put one of these after the colon: {_listed(several)}."
            )


def _models(names: Collection[str]) -> list[str]:
    """Return the first part of each model. A name that would leave its folder is passed over."""
    return sorted(
        name
        for name in names
        if name.endswith(".gguf")
        and name == part_names(name)[0]
        and not any(word in name.lower() for word in _NOT_MODELS)
        and name.isprintable()
        and not {"", ".."} & set(re.split(r"[/\\:]", name))
    )


def _matches(wanted: str, names: Collection[str]) -> list[str]:
    """`wanted` is a file's name, or a whole word of one in any case, such as its quantisation."""
    models = _models(names)
    if wanted.endswith(".gguf"):
        first = part_names(wanted)[0]
        return [first] if first in models else [n for n in models if n.endswith(f"/{first}")]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?!\w)", re.IGNORECASE)
    stems = {name: _ENDING.sub("", name.rpartition("/")[2]) for name in models}
    found = [name for name in models if word.search(stems[name])]
    # Q4_K_M is the plain file where there is also a UD-Q4_K_M; and a whole file beats its parts.
    plain = [name for name in found if _quant(name) == wanted.upper()] or found
    if len({stems[name] for name in plain}) == 1:
        return [name for name in plain if len(part_names(name)) == 1] or plain
    return plain


def _quant(name: str) -> str:
    found = [match[0] for match in _QUANT.finditer(name.rpartition("/")[2])]
    return found[-1].upper() if found else ""


def _label(name: str, models: Collection[str]) -> str:
    quant = _quant(name)
    return quant if quant and len(_matches(quant, models)) == 1 else name


def _listed(items: list[str]) -> str:
    more = f", and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more


def _is_whole(path: Path) -> bool:
    return all(path.with_name(name).is_file() for name in part_names(path.name))


def _note(location: HubGguf) -> Path:
    """The file that holds the path which a name stands for."""
    name = ascii((location.repository, location.revision, location.file))
    return cache_dir("hub") / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.v1"
