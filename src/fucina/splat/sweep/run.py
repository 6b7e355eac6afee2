"""A whole sweep: what is left to do in its folder, and the record of each run as it ends."""

import signal
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path

from fucina.errors import ConflictError, InputError
from fucina.progress import log
from fucina.signals import handling
from fucina.splat.formats import RESULT_NAME
from fucina.splat.sweep.ledger import LEDGER_NAME, Entry, read_ledger, write_ledger
from fucina.splat.sweep.plan import Run
from fucina.splat.sweep.work import LOCK_NAME, Workplace
from fucina.splat.training.checkpoint import CHECKPOINT_NAME
from fucina.splat.training.results import require_writable
from fucina.storage import locked

Runner = Callable[[Sequence[Run], Workplace], Generator[Entry, None, None]]
"""Yields each run as it ends. Closing it stops the rest, at a checkpoint."""


def sweep(runs: Sequence[Run], place: Workplace, runner: Runner, resume: bool) -> list[Entry]:
    """Return an entry for each run. With `resume`, scored runs stand and the others go on."""
    require_writable(place.folder)
    with _alone_in(place.folder), handling([signal.SIGTERM], signal.default_int_handler):
        entries = _earlier(place.folder, resume)
        for run in runs:
            entries[run.place] = _carried_over(run, entries.get(run.place), place.folder)
        write_ledger(place.folder, entries.values())
        if left := [entries[run.place].run for run in runs if entries[run.place].score is None]:
            try:
                with closing(runner(left, place)) as ended:
                    for count, entry in enumerate(ended, len(runs) - len(left) + 1):
                        entries[entry.run.place] = entry
                        write_ledger(place.folder, entries.values())
                        _announce(entry, f"{count} of {len(runs)}")
            except KeyboardInterrupt:
                log.info("Stopped. The same command with --resume goes on.")
                raise
    return [entries[run.place] for run in runs]


def _earlier(folder: Path, resume: bool) -> dict[Path, Entry]:
    if not (folder / LEDGER_NAME).exists():
        return {}
    entries = {entry.run.place: entry for entry in read_ledger(folder)}
    if resume:
        return entries
    if any(_has_work(entry, folder) for entry in entries.values()):
        raise InputError(f"{folder} holds a sweep. Give --resume to go on, or another folder.")
    return {}


def _carried_over(run: Run, earlier: Entry | None, folder: Path) -> Entry:
    """Work is only ever continued as the run that it began as."""
    if not _has_work(earlier or Entry(run), folder):
        return Entry(run)
    if earlier is None:
        raise InputError(
            f"{folder / run.place} holds a run that {LEDGER_NAME} does not list, so its settings "
            "are not known. Move it away, or give another folder."
        )
    changes = run.setup.changes_from(earlier.run.setup)
    if run.source != earlier.run.source:
        changes.insert(0, ("scene", earlier.run.source, run.source))
    if changes:
        name, before, now = changes[0]
        raise InputError(
            f"In {folder}, the run {run} has {name} {before}, not {now}. "
            "Give the same, or another folder."
        )
    if run.has_other_views_than(earlier.run):
        raise InputError(
            f"In {folder}, the run {run} began on other views than {run.source} has now. "
            "Restore the scene, or give another folder."
        )
    return Entry(earlier.run, earlier.score)


def _has_work(entry: Entry, folder: Path) -> bool:
    files = (folder / entry.run.place / name for name in (RESULT_NAME, CHECKPOINT_NAME))
    return entry.score is not None or any(path.exists() for path in files)


def _announce(entry: Entry, count: str) -> None:
    if entry.score:
        log.info("%s: %s: %.2f dB (%s)", count, entry.run, entry.score.psnr, entry.score.device)
    else:
        log.warning("%s: %s failed. %s", count, entry.run, entry.error)


def _alone_in(folder: Path) -> AbstractContextManager[None]:
    def refuse() -> None:
        raise ConflictError(f"Another sweep is running in {folder}.") from None

    return locked(folder / LOCK_NAME, on_wait=refuse)
