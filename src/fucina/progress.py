"""Notices and progress bars. Both go to stderr, so that stdout holds results alone."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

log = logging.getLogger("fucina")
"""Notices, at INFO. The command line shows them; a program chooses through `logging`."""


class Advance(Protocol):
    def __call__(self, amount: int, /, note: str = "") -> None:
        """Move a bar on, and show a note beside it."""


@contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    """Yield a function that advances a bar by some amount. Only a terminal shows the bar."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount, note="": None
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
    )
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, note="")
        yield lambda amount, note="": bar.update(task, advance=amount, note=note)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop the notices of every thread, for work that will be done again aloud."""
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before
