"""Launches with the host's work between them, replayed as one program."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from fucina.device import Device, Launch, Program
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
        choices.record(device, part) if isinstance(part, list) else part for part in segments(work)
    ]
    if len(parts) == 1 and isinstance(parts[0], Program):
        return parts[0]
    return _Interrupted(device, parts)


class _Interrupted(Program):
    def __init__(self, device: Device, parts: Sequence[Program | HostWork]) -> None:
        programs = [part for part in parts if isinstance(part, Program)]
        super().__init__([launch for program in programs for launch in program.launches])
        self._device, self._parts = device, parts

    def replay(self) -> None:
        for part in self._parts:
            if isinstance(part, Program):
                part.replay()
            else:
                part(self._device)

    def time(self, repeats: int = 1) -> float:
        self._device.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            self.replay()
        self._device.synchronize()
        return (time.perf_counter() - start) / repeats

    def time_launches(self) -> list[float]:
        seconds = []
        for part in self._parts:
            if isinstance(part, Program):
                seconds += part.time_launches()
            else:
                part(self._device)
        return seconds
