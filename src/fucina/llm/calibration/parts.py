"""Cuts a model's stages into parts that can run one after another, each with its weights alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fucina.device.buffer import ALIGNMENT, round_up
from fucina.llm.compiler.graph import Matrix, Node, Vector
from fucina.llm.compiler.stages import Stage
from fucina.llm.formats import Format
from fucina.llm.kernels import Backend
from fucina.llm.runtime.placement import Placement, weights_of


@dataclass(frozen=True, eq=False)
class Part:
    """Stages up to the next change of the residual: about half a layer. The last part is the head.

    It reads the `inputs` of earlier parts. `live` is all that later parts read.
    """

    stages: tuple[Stage, ...]
    weights: tuple[Matrix | Vector, ...]
    inputs: tuple[Node, ...]
    live: tuple[Node, ...]

    @property
    def matrices(self) -> list[str]:
        """The names of the tensors that it reads as matrices."""
        return list(dict.fromkeys(w.tensor for w in self.weights if isinstance(w, Matrix)))


def split_model(stages: Sequence[Stage]) -> list[Part]:
    places: dict[Node, int] = {stage: place for place, stage in enumerate(stages)}
    last_read = {value: places[stage] for stage in stages for value in stage.inputs}
    # A residual comes of the one before it, which is the oldest of its inputs that is as wide.
    ends, residuals = [len(stages)], list(stages[-1].inputs)
    while residuals:
        residual = min(residuals, key=places.__getitem__)
        ends.insert(0, places[residual] + 1)
        residuals = [value for value in residual.inputs if value.width == residual.width]

    parts = []
    for first, end in zip([0, *ends], ends, strict=False):
        own = tuple(stages[first:end])
        weights = dict.fromkeys(weight for stage in own for weight in weights_of(stage))
        inputs = dict.fromkeys(x for stage in own for x in stage.inputs if places[x] < first)
        live = [value for value in stages[:end] if last_read.get(value, 0) >= end]
        parts.append(Part(own, tuple(weights), tuple(inputs), tuple(live)))
    return parts


def overlay(parts: Sequence[Part], formats: Mapping[str, Format], backend: Backend) -> Placement:
    """Place each part's weights over the last one's, after those that several parts share."""
    placement = Placement([stage for part in parts for stage in part.stages], formats, backend)
    uses = Counter(weight for part in parts for weight in part.weights)

    def place(weights: list[Matrix | Vector], end: int) -> int:
        for weight in weights:
            placement.spans[weight] = range(end, end + len(placement.spans[weight]))
            end = round_up(placement.spans[weight].stop, ALIGNMENT)
        return end

    start = place([weight for weight, count in uses.items() if count > 1], 0)
    placement.size = max(place([w for w in part.weights if uses[w] == 1], start) for part in parts)
    return placement
