"""Runs one after another, each in a process of its own: a crash or a faulted GPU ends only that."""

import _thread
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from fucina.device import open_device
from fucina.errors import FucinaError
from fucina.progress import log
from fucina.splat.sweep.ledger import Entry
from fucina.splat.sweep.plan import Run
from fucina.splat.sweep.work import ATTEMPTS, Workplace, lost, perform

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

T = TypeVar("T")


def in_turn(runs: Sequence[Run], place: Workplace) -> Generator[Entry, None, None]:
    # In a worker too, since this process would hold on to a GPU that it had opened.
    if error := _in_worker(partial(_device_error, place), logging.INFO):
        raise error
    for run in runs:
        log.info("Training %s", run)
        for _ in range(ATTEMPTS):
            if entry := _in_worker(partial(perform, run, place), logging.WARNING):
                break
            log.warning("The worker of %s has died.", run)
        yield entry or lost(run)


def _device_error(place: Workplace) -> FucinaError | None:
    try:
        open_device(place.device, place.threads).close()
    except FucinaError as error:
        return error
    return None


class _Notice(NamedTuple):
    level: int
    text: str


def _in_worker(job: Callable[[], T], level: int) -> T | None:
    """Return a job's result, or None if its process dies. Show its notices from `level` up."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_work, args=(job, level, theirs))
    try:
        with _signals_blocked(), theirs:
            worker.start()
        while isinstance(message := ours.recv(), _Notice):
            log.log(message.level, "%s", message.text)
    except (EOFError, ConnectionError):
        return None
    finally:
        ours.close()
        if worker.is_alive():
            worker.join()
    result: T = message
    return result


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A process that starts meanwhile never hears Ctrl-C or SIGTERM.

    Terminals and service managers signal every process. A worker would be told twice, by them and
    by the sweep, and the second time would cut its checkpoint short.
    """
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # The first spawn would start it, which unblocks both.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _work(job: Callable[[], object], level: int, sweep: "Connection") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # For Windows, which cannot block it.
    threading.Thread(target=_stop_with, args=(sweep,), daemon=True).start()
    log.addHandler(_Forwarder(sweep, level))
    log.setLevel(logging.INFO)
    with suppress(KeyboardInterrupt, ConnectionError):
        sweep.send(job())


def _stop_with(sweep: "Connection") -> None:
    """End this process once the sweep closes its end, whether it stops or is killed."""
    with suppress(EOFError, OSError):
        sweep.recv()
    if callable(signal.getsignal(signal.SIGTERM)):  # It is training, and saves a checkpoint first.
        _thread.interrupt_main(signal.SIGTERM)
    else:
        os._exit(0)


class _Forwarder(logging.Handler):
    def __init__(self, sweep: "Connection", level: int) -> None:
        super().__init__(level)
        self._sweep = sweep

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(ConnectionError):
            self._sweep.send(_Notice(record.levelno, record.getMessage()))
