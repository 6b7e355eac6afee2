"""Where each of a model's weights lies in the one buffer that holds them all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass

import numpy as np

from fucina.device import Buffer
from fucina.device.buffer import ALIGNMENT, round_up
from fucina.llm.compiler.graph import Matrix, Vector
from fucina.llm.compiler.stages import Stage
from fucina.llm.formats import Format
from fucina.llm.kernels import Backend
from fucina.llm.kernels.operations import Weights


class Placement:
    """Matrices are packed and vectors are float32, in order of use. A tied matrix is there once."""

    def __init__(
        self,
        stages: Sequence[Stage],
        formats: Mapping[str, Format],
        backend: Backend,
        whole: bool = True,
    ) -> None:
        self.stages = stages
        self.whole = whole
        """Unless it is `whole`, the model's other stages are on another device."""
        self.formats = {name: backend.runs_as(stored) for name, stored in formats.items()}
        self.backend = backend
        self.spans: dict[Matrix | Vector, range] = {}
        self.size = 0
        for weight in dict.fromkeys(weight for stage in stages for weight in weights_of(stage)):
            self.spans[weight] = range(self.size, self.size + self._bytes(weight))
            self.size = round_up(self.spans[weight].stop, ALIGNMENT)

    @property
    def device_bytes(self) -> int:
        """`size`, and at most what the device copies of the weights that lie across its cuts."""
        piece = self.backend.device.piece_bytes
        cut = [span for span in self.spans.values() if span.start % piece + len(span) > piece]
        return self.size + sum(round_up(len(span), ALIGNMENT) for span in cut)

    def matrix(self, buffer: Buffer, matrix: Matrix) -> Weights:
        span = self.spans[matrix]
        data = buffer.view((len(span),), np.uint8, span.start)
        return Weights(
            data, self.formats[matrix.tensor], matrix.rows, matrix.columns, matrix.experts
        )

    def vector(self, buffer: Buffer, vector: Vector) -> Buffer:
        return buffer.view((vector.size,), np.float32, self.spans[vector].start)

    def _bytes(self, weight: Matrix | Vector) -> int:
        if isinstance(weight, Vector):
            return 4 * weight.size
        one = self.backend.packed_bytes(self.formats[weight.tensor], weight.rows, weight.columns)
        return max(weight.experts, 1) * one


def weights_of(part: object) -> Iterator[Matrix | Vector]:
    """Yield the weights in a stage's fields, at any depth. Its inputs, a tuple, are passed over."""
    if isinstance(part, Matrix | Vector):
        yield part
    elif is_dataclass(part):
        for value in vars(part).values():
            yield from weights_of(value)
