"""Files of weights that a model on the hub still lacks here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from fucina.progress import log
from fucina.sizes import format_bytes


@dataclass(frozen=True)
class Download:
    path: Path
    nbytes: int
    fetch: Callable[[], None]


def missing_bytes(downloads: Iterable[Download]) -> int:
    return sum(download.nbytes for download in _missing(downloads))


def fetch_missing(model: str, downloads: Iterable[Download]) -> None:
    if wanted := _missing(downloads):
        log.info("Downloading %s (%s).", model, format_bytes(missing_bytes(wanted)))
    for download in wanted:
        download.fetch()


def _missing(downloads: Iterable[Download]) -> list[Download]:
    return [download for download in downloads if not download.path.exists()]
