"""A step that runs on two devices by turns, as recorded segments with copies between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from fucina.device import Buffer, Device, Program
from fucina.device.interrupted import Part, joined
from fucina.llm.compiler.graph import Node
from fucina.llm.compiler.stages import Stage
from fucina.llm.runtime.step import Step


@dataclass(frozen=True)
class _Copy:
    """A stage's result, on its way to the other device. Reading it waits for the sender."""

    sender: Device
    source: Buffer
    receiver: Device
    target: Buffer

    def run(self) -> None:
        self.receiver.write(self.target, self.sender.read(self.source))


def record_step(stages: Sequence[Stage], steps: Sequence[Step]) -> Program:
    """Record the stages, each with the buffers of its own device. One segment is left bare.

    Every device has the whole model's arena, so a result has a place on both while it is alive.
    """
    step_of = {stage: step for step in steps for stage in step.stages}
    parts: list[Part] = []
    present: set[tuple[Node, Step]] = set()
    made_by: dict[Node, Step] = {}
    for step, group in groupby(stages, step_of.__getitem__):
        own = list(group)
        for stage in own:
            for value in stage.inputs:
                if (value, step) not in present:
                    parts.append(_copy(value, made_by[value], step).run)
                    present.add((value, step))
            made_by[stage] = step
            present.add((stage, step))
        backend = step.backend
        parts.append(backend.choices.record(backend.device, step.lower(own)))
    return joined(parts, step.backend.device)


def _copy(value: Node, sender: Step, receiver: Step) -> _Copy:
    """Each device rounds a step up to a size of its own. The tokens fit in the smaller."""
    source, target = sender.value(value), receiver.value(value)
    rows = min(source.shape[0], target.shape[0])
    return _Copy(sender.backend.device, source[:rows], receiver.backend.device, target[:rows])
