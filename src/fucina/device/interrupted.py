"""Programs with the host's work between them, replayed as one."""

import time
from collections.abc import Callable, Sequence

from fucina.device.base import Device, Program

Part = Program | Callable[[], None]


def joined(parts: Sequence[Part], last: Device) -> Program:
    """A lone program is left bare. The whole has ended when the device `last` has."""
    if len(parts) == 1 and isinstance(parts[0], Program):
        return parts[0]
    return _Interrupted(parts, last)


class _Interrupted(Program):
    def __init__(self, parts: Sequence[Part], last: Device) -> None:
        programs = [part for part in parts if isinstance(part, Program)]
        super().__init__([launch for program in programs for launch in program.launches])
        self._parts, self._last = parts, last

    def replay(self) -> None:
        for part in self._parts:
            if isinstance(part, Program):
                part.replay()
            else:
                part()

    def time(self, repeats: int = 1) -> float:
        self._last.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            self.replay()
        self._last.synchronize()
        return (time.perf_counter() - start) / repeats

    def time_launches(self) -> list[float]:
        seconds = []
        for part in self._parts:
            if isinstance(part, Program):
                seconds += part.time_launches()
            else:
                part()
        return seconds
