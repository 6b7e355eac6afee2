"""Handling Ctrl-C and SIGTERM for the length of a block. Python lets only the main thread do so."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

STOPS = (signal.SIGINT, signal.SIGTERM)
_USUAL: dict[int, Handler | signal.Handlers] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


@contextmanager
def handling(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    on_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers} if on_main else {}
    try:
        yield
    finally:
        for number, action in earlier.items():
            signal.signal(number, action)


@contextmanager
def stops_noted() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM only set the event. A second one acts at once.

    A program's own handlers are left alone.
    """
    noted = threading.Event()
    unhandled = [number for number in STOPS if signal.getsignal(number) is _USUAL[number]]

    def note(*_: object) -> None:
        noted.set()
        for number in unhandled:
            signal.signal(number, _USUAL[number])

    with handling(unhandled, note):
        yield noted


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Note a Ctrl-C during the block, and give it to its handler afterwards."""
    if not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    frames: list[FrameType | None] = []
    try:
        with handling([signal.SIGINT], lambda _, frame: frames.append(frame)):
            yield
    finally:
        if frames:
            handler(signal.SIGINT, frames[0])
