"""What models take in fucina's caches, and what of it can go."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fucina.errors import FucinaError, StorageError
from fucina.llm.artifact.cache import cached_artifacts
from fucina.llm.runtime.deployment import deployments_of
from fucina.llm.runtime.sessions.files import saved_names, state_path
from fucina.llm.sources import GgufPath, hub_gguf, locate, registry
from fucina.llm.sources.location import HubGguf
from fucina.storage import cache_dir, clear_abandoned

CACHES = ("artifacts", "deployments", "sessions", "kernels")


def cached_files(cache: str) -> list[Path]:
    """Return a cache's finished files. Locks and work in progress are not among them."""
    paths = sorted(cache_dir(cache).glob("*"))
    return [p for p in paths if p.is_file() and p.suffix != ".lock" and not p.name.startswith(".")]


def files_of(model: str) -> list[Path]:
    """Return the files that were made for a model. The user's own file is not one."""
    with suppress(FucinaError):  # Its file is gone, and so is the use for them.
        location = locate(model)
        if isinstance(location, GgufPath):
            return deployments_of(location.path)
        if isinstance(location, HubGguf):
            return deployments_of(path) if (path := hub_gguf.fetched(location)) else []
        artifacts = cached_artifacts(location)
        return artifacts + [path for each in artifacts for path in deployments_of(each)]
    return []


def size_of(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):
            total += path.stat().st_size
    return total


def prunable(everything: bool) -> list[Path]:
    """Return all cached files, or those that no registered model or saved session uses."""
    if everything:
        return [path for cache in CACHES for path in cached_files(cache)]
    used = {path for name in registry.entries() for path in files_of(name)}
    used |= {state_path(name) for name in saved_names()}
    caches = (cache for cache in CACHES if cache != "kernels")
    return [path for cache in caches for path in cached_files(cache) if path not in used]


def prune(paths: Iterable[Path]) -> None:
    for cache in CACHES:
        clear_abandoned(cache_dir(cache))
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(f"Could not delete {path}: {error.strerror}.") from error
