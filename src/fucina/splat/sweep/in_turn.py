"""Runs one after another, each in a process of its own: a crash or a faulted GPU ends only that."""

import multiprocessing
import signal
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from fucina.progress import log
from fucina.splat.sweep.ledger import Entry
from fucina.splat.sweep.plan import Run
from fucina.splat.sweep.work import ATTEMPTS, Workplace, lost, perform

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


def in_turn(runs: Sequence[Run], place: Workplace) -> Generator[Entry, None, None]:
    for run in runs:
        log.info("Training %s", run)
        attempts = (_attempt(run, place) for _ in range(ATTEMPTS))
        yield next(filter(None, attempts), lost(run))


def _attempt(run: Run, place: Workplace) -> Entry | None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_work, args=(run, place, theirs))
    worker.start()
    theirs.close()
    try:
        entry: Entry = ours.recv()
    except (EOFError, ConnectionError):
        log.warning("The worker of %s has died.", run)
        return None
    finally:
        ours.close()
        worker.join()
    return entry


def _work(run: Run, place: Workplace, sweep: "Connection") -> None:
    """Save a checkpoint and leave once the sweep closes its end, whether it stops or is killed."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            sweep.recv()
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # With Ctrl-C too, it would be told twice.
    threading.Thread(target=watch, daemon=True).start()
    with suppress(KeyboardInterrupt, ConnectionError):
        sweep.send(perform(run, place))
