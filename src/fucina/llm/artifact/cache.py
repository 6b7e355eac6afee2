"""Opens a model for running: a GGUF file as it is, and a checkpoint compiled once."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from fucina.errors import FormatError, InputError, StorageError, UnsupportedError
from fucina.llm.artifact import presets
from fucina.llm.artifact.compile import Blueprint, as_stored, plan_artifact, write_artifact
from fucina.llm.families import build_graph
from fucina.llm.gguf import GgufFile, read_gguf
from fucina.llm.sources import Folder, Gguf, HubId, Source, SourceName, fetch_gguf, locate, registry
from fucina.llm.sources.source import SMALL_FILES
from fucina.llm.sources.version import FORMAT_VERSION, require_known_version
from fucina.progress import log
from fucina.storage import cache_dir, locked
from fucina.version import VERSION

DAMAGE = (FormatError, UnsupportedError)
"""This fucina wrote each cached artifact, so one that asks for something unknown is damaged too."""


def open_artifact(
    source: SourceName,
    quant: str | None = None,
    *,
    admit: Callable[[Blueprint], None] | None = None,
) -> GgufFile:
    """Return the checked header of a model that fucina can run.

    Before any weights are downloaded or compiled, `admit` sees what is planned, and may raise.
    """
    quant = registry.quant_for(source, quant)
    location = locate(source)

    def admit_download(remote: Source) -> None:
        blueprint = as_stored(remote)
        _require_quant(remote.name, blueprint.quant, quant)
        if admit is not None:
            admit(blueprint)

    if isinstance(location, Gguf):
        return _checked(fetch_gguf(location, admit_download), quant)

    preset = presets.writable_preset(quant)
    presets.announce_default(quant)
    model, state = _cache_names(location)
    path = cache_dir("artifacts") / f"{model}.{preset}.{state}.gguf"
    if file := _cached(path):
        return file
    blueprint = plan_artifact(location, preset)
    if admit is not None:
        admit(blueprint)

    with _turn(path.with_name(f"{model}.lock")):
        if file := _cached(path):
            return file
        _remove_stale(path.parent, model, state)
        write_artifact(blueprint, path)
    return _checked(read_gguf(path))


def cached_artifacts(location: HubId | Folder) -> list[Path]:
    """Return what a checkpoint, as it now is, has been compiled to."""
    model, state = _cache_names(location)
    paths = sorted(cache_dir("artifacts").glob(f"*.{state}.gguf"))
    return [path for path in paths if path.stem.rsplit(".", 2)[0] == model]


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """A second process waits for the first one's artifact, and so never replaces it in use."""
    waiting = partial(log.info, "Waiting for another process that is compiling this model.")
    with ExitStack() as held:
        try:
            held.enter_context(locked(path, waiting))
        except StorageError as error:
            raise StorageError(f"{error} FUCINA_HOME moves the caches.") from error
        yield


def _checked(file: GgufFile, quant: str | None = None) -> GgufFile:
    name = str(file.path)
    require_known_version(file.metadata, name)
    build_graph(file.metadata, file.tensors, name)
    _require_quant(name, presets.quant_of(file.metadata, file.tensors), quant)
    return file


def _require_quant(name: str, stored: str, quant: str | None) -> None:
    if quant is not None and presets.preset_name(quant) != stored:
        raise InputError(
            f"{name} is {stored}, not {quant}, and a GGUF file runs as it is. "
            "Leave out the quantisation, or make another file with `fucina compile`."
        )


def _cached(path: Path) -> GgufFile | None:
    try:
        return _checked(read_gguf(path)) if os.path.exists(path) else None  # noqa: PTH110 (this never raises)
    except DAMAGE:
        discard_damaged(path)
        return None


def discard_damaged(path: Path) -> bool:
    """Delete a damaged artifact, if it is one of the cache's, and tell whether it is gone."""
    with suppress(OSError):
        if path.parent.samefile(cache_dir("artifacts")):
            path.unlink()
            log.info("The cached artifact is damaged, so it is compiled again.")
            return True
    return False


def _cache_names(location: HubId | Folder) -> tuple[str, str]:
    """Return a name for the model, and one for the state of its files and of this compiler."""
    state: list[object] = [VERSION, FORMAT_VERSION]
    if isinstance(location, HubId):
        revision = f"@{_short_digest(location.revision)}" if location.revision else ""
        return location.repository.replace("/", "--") + revision, _short_digest(state)
    folder = location.path.resolve()
    for path in [*(folder / name for name in SMALL_FILES), *sorted(folder.glob("*.safetensors"))]:
        with suppress(OSError):
            status = path.stat()
            state.append((path.name, status.st_size, status.st_mtime_ns))
    return f"{folder.name[:40]}@{_short_digest(str(folder))}", _short_digest(state)


def _short_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _remove_stale(cache: Path, model: str, state: str) -> None:
    for path in cache.glob("*.gguf"):
        if path.stem.rsplit(".", 2)[0] == model and not path.stem.endswith(state):
            with suppress(OSError):
                path.unlink()
