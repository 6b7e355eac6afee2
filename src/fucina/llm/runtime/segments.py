"""A step that runs on two devices by turns, as recorded segments with copies between them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from fucina.device import Buffer, Device, Program
from fucina.llm.compiler.graph import Node
from fucina.llm.compiler.stages import Stage
from fucina.llm.runtime.step import Step


@dataclass(frozen=True)
class _Copy:
    """A stage's result, on its way to the other device."""

    sender: Device
    source: Buffer
    receiver: Device
    target: Buffer

    def run(self) -> None:
        self.receiver.write(self.target, self.sender.read(self.source))


class Segments(Program):
    """A device's order of work is all that it needs: a copy waits for the sender's."""

    def __init__(self, segments: Sequence[tuple[list[_Copy], Program]], last: Device) -> None:
        super().__init__([launch for _, program in segments for launch in program.launches])
        self._segments, self._last = segments, last

    def replay(self) -> None:
        for copies, program in self._segments:
            for copy in copies:
                copy.run()
            program.replay()

    def time(self, repeats: int = 1) -> float:
        self._last.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            self.replay()
        self._last.synchronize()
        return (time.perf_counter() - start) / repeats

    def time_launches(self) -> list[float]:
        seconds = []
        for copies, program in self._segments:
            for copy in copies:
                copy.run()
            seconds += program.time_launches()
        return seconds


def record_step(stages: Sequence[Stage], steps: Sequence[Step]) -> Program:
    """Record the stages, each with the buffers of its own device. One segment is left bare.

    Every device has the whole model's arena, so a result has a place on both while it is alive.
    """
    step_of = {stage: step for step in steps for stage in step.stages}
    segments = []
    present: set[tuple[Node, Step]] = set()
    made_by: dict[Node, Step] = {}
    for step, group in groupby(stages, step_of.__getitem__):
        own, copies = list(group), []
        for stage in own:
            for value in stage.inputs:
                if (value, step) not in present:
                    copies.append(_copy(value, made_by[value], step))
                    present.add((value, step))
            made_by[stage] = step
            present.add((stage, step))
        backend = step.backend
        segments.append((copies, backend.choices.record(backend.device, step.lower(own))))
    return Segments(segments, step.backend.device) if len(segments) > 1 else segments[0][1]


def _copy(value: Node, sender: Step, receiver: Step) -> _Copy:
    """Each device rounds a step up to a size of its own. The tokens fit in the smaller."""
    source, target = sender.value(value), receiver.value(value)
    rows = min(source.shape[0], target.shape[0])
    return _Copy(sender.backend.device, source[:rows], receiver.backend.device, target[:rows])
