"""Lets threads take turns at one engine, and keeps Ctrl-C from cutting a turn in half."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class FairLock:
    """A lock that a thread cannot take twice in a row while another is waiting for it."""

    def __init__(self) -> None:
        self._next, self._lock = threading.Lock(), threading.Lock()

    @contextmanager
    def take(self) -> Iterator[None]:
        with _interrupts_deferred():
            with self._next:  # A waiter holds this, so the last owner must queue behind it.
                self._lock.acquire()
            try:
                yield
            finally:
                self._lock.release()


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Note a Ctrl-C during the block, and give it to its handler afterwards."""
    on_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if on_main else None
    if not callable(handler):
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda number, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
