"""Lays out the results of stages in one arena, where a result's space is reused once it is dead."""

from collections.abc import Sequence
from dataclasses import dataclass

from fucina.device.buffer import ALIGNMENT, round_up
from fucina.errors import UnsupportedError
from fucina.llm.compiler.graph import Node
from fucina.llm.compiler.stages import Stage


@dataclass(frozen=True)
class ArenaPlan:
    """All in bytes for each token: a step multiplies them by its capacity."""

    offsets: dict[Node, int]
    size: int


def plan_arena(stages: Sequence[Stage]) -> ArenaPlan:
    """Place every result but the last, the logits, which has far fewer rows than a step."""
    last_reader = {value: stage for stage in stages for value in stage.inputs}
    offsets: dict[Node, int] = {}
    live: dict[Node, range] = {}
    size = 0
    for stage in stages[:-1]:
        if stage.overwritten is None:
            live[stage] = _first_gap(list(live.values()), round_up(4 * stage.width, ALIGNMENT))
        elif last_reader[stage.overwritten] is stage:
            live[stage] = live[stage.overwritten]
        else:
            raise UnsupportedError("This model reads a residual again after adding to it.")
        offsets[stage] = live[stage].start
        size = max(size, live[stage].stop)
        live = {value: span for value, span in live.items() if last_reader[value] is not stage}
    return ArenaPlan(offsets, size)


def _first_gap(taken: list[range], size: int) -> range:
    start = 0
    for span in sorted(taken, key=lambda span: span.start):
        if start + size <= span.start:
            break
        start = span.stop
    return range(start, start + size)
