"""Which stages of a model run on the CPU when the GPU cannot hold all. Policy, with no device."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fucina.llm.compiler.graph import Node
from fucina.llm.compiler.stages import AttendStage, ExpertsStage, KvCache, QkvStage, Stage
from fucina.llm.runtime.placement import weights_of
from fucina.sizes import parse_size

_LAYER = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class Offload:
    """Lets the CPU, with `threads`, run what does not fit in `gpu_memory`, or in what is free."""

    gpu_memory: int | None = None
    threads: int | None = None
    auto: bool = False
    """Whether the user named no device. Then weights that only the CPU has kernels for keep the
    model there, where a named GPU would widen them."""


def offload_for(device: str, gpu_memory: int | str | None, threads: int | None) -> Offload | None:
    """Return what a user's choices allow: a GPU that is named, with no size, holds all or none."""
    auto = device == "auto"
    if gpu_memory is not None:
        return Offload(parse_size(gpu_memory, name="--gpu-memory"), threads, auto)
    return Offload(None, threads, auto) if auto else None


@dataclass(frozen=True)
class Split:
    on_cpu: frozenset[Stage]
    description: str
    """What those stages are, in a user's words."""


def choose_split(stages: Sequence[Stage], fits: Callable[[list[Stage]], bool]) -> Split:
    """For a model that does not fit whole, return the least split whose other stages `fits`."""

    def enough(split: Split) -> bool:
        return fits([stage for stage in stages if stage not in split.on_cpu])

    choices = splits(stages)
    return choices[bisect_left(choices, True, hi=len(choices) - 1, key=enough)]


def splits(stages: Sequence[Stage]) -> list[Split]:
    """Return the splits that there are, each within the next, up to the whole model.

    A token reads few of the experts' bytes, so those go first. Layers go from the first on, with
    the embeddings, so that what they pass to the GPU crosses once. The head goes last.
    """
    layer_of, body = _layers(stages), stages[:-1]
    count = max(layer_of.values()) + 1
    experts = [stage for stage in body if isinstance(stage, ExpertsStage)]
    found = []
    for moved in range(1, len(experts) + 1):
        found.append(Split(frozenset(experts[:moved]), f"the experts of {moved} of {count} layers"))
    opening = "all experts and " if experts else ""
    for moved in range(1, count + 1):
        on_cpu = frozenset([*experts, *(stage for stage in body if layer_of[stage] < moved)])
        found.append(Split(on_cpu, f"{opening}{moved} of {count} layers"))
    return [*found, Split(frozenset(stages), "the whole model")]


def _layers(stages: Sequence[Stage]) -> dict[Node, int]:
    """Return the layer that each stage moves with: its weights', or else its inputs'.

    A stage that reads another layer's keys and values must be where they are.
    """
    layer_of: dict[Node, int] = {}
    keepers: dict[KvCache, int] = {}
    for stage in stages:
        named = [_LAYER.match(weight.tensor) for weight in weights_of(stage)]
        own = [int(match[1]) for match in named if match]
        layer = max(own or [layer_of[value] for value in stage.inputs] or [0])
        if isinstance(stage, QkvStage):
            layer = keepers.setdefault(stage.cache, layer)
        if isinstance(stage, AttendStage):
            layer = layer_of[stage.inputs[0]]
        layer_of[stage] = layer
    return layer_of
