"""Launches with the host's work between them, replayed as one program."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

from fucina.device import Device, Launch, Program
from fucina.device.interrupted import joined
from fucina.evidence.variants import Choices

HostWork = Callable[[Device], None]
Work = Launch | HostWork


def segments(work: Sequence[Work]) -> Iterator[list[Launch] | HostWork]:
    """Gather each unbroken run of launches into a list."""
    for _, run in groupby(work, lambda item: isinstance(item, Launch)):
        items = list(run)
        if launches := [item for item in items if isinstance(item, Launch)]:
            yield launches
        yield from (item for item in items if not isinstance(item, Launch))


def record(device: Device, choices: Choices, work: Sequence[Work]) -> Program:
    """Without any of the host's work, this is the device's own program."""
    parts = [
        choices.record(device, part) if isinstance(part, list) else partial(part, device)
        for part in segments(work)
    ]
    return joined(parts, device)
