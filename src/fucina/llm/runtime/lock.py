"""Lets threads take turns at one engine, and keeps Ctrl-C from cutting a turn in half."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fucina.signals import interrupt_deferred


class FairLock:
    """A lock that a thread cannot take twice in a row while another is waiting for it."""

    def __init__(self) -> None:
        self._next, self._lock = threading.Lock(), threading.Lock()

    @contextmanager
    def take(self) -> Iterator[None]:
        with interrupt_deferred():
            with self._next:  # A waiter holds this, so the last owner must queue behind it.
                self._lock.acquire()
            try:
                yield
            finally:
                self._lock.release()
