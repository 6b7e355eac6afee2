"""Runs a model on the CPU one part at a time, so that only that part's weights are in memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from fucina.device import Buffer, Launch
from fucina.device.buffer import Array, ceil_div
from fucina.device.cpu import CpuDevice
from fucina.llm.calibration.parts import Part, overlay
from fucina.llm.compiler.graph import Node, Vector
from fucina.llm.compiler.rotary import frequencies
from fucina.llm.compiler.stages import QkvStage
from fucina.llm.families import Tensor
from fucina.llm.kernels import backend_for
from fucina.llm.kernels.operations import PAGE
from fucina.llm.runtime.deployment import pack_piece, pieces
from fucina.llm.runtime.memory import Limits, plan_memory, resident_buffers
from fucina.llm.runtime.step import Step

CAPACITY = 512
"""The tokens of one step, which is also the longest text that is run."""
_OUTPUTS = 64
_MOST_TEXTS = CAPACITY // PAGE


@dataclass(frozen=True)
class Batch:
    """Texts of one length that share a step, and their results so far that are still needed."""

    tokens: Array  # int32 [texts, length]
    values: Mapping[Node, Array] = field(default_factory=dict)

    @property
    def pages(self) -> int:
        return len(self.tokens) * ceil_div(self.tokens.shape[1], PAGE)


def batches(texts: Array) -> list[Batch]:
    step = CAPACITY // (ceil_div(texts.shape[1], PAGE) * PAGE)
    return [Batch(texts[first : first + step]) for first in range(0, len(texts), step)]


class Runner:
    """`load` a part, and then `run` batches through it, or take their `logits` from the head."""

    def __init__(self, parts: list[Part], tensors: Mapping[str, Tensor], device: CpuDevice) -> None:
        self.device, self._tensors = device, tensors
        formats = {name: tensor.format for name, tensor in tensors.items()}
        self.placement = overlay(parts, formats, backend_for(device))
        stages = [stage for part in parts for stage in part.stages]
        plan = plan_memory(stages, self.placement, Limits(CAPACITY, "f32", _MOST_TEXTS), CAPACITY)
        plan = replace(plan, sequences=_MOST_TEXTS)
        self.weights = device.allocate((self.placement.size,), np.uint8)
        self._resident = resident_buffers(
            stages, plan, self.weights, device.allocate, device.allocate
        )
        for rope, buffer in self._resident.frequencies.items():
            device.write(buffer, frequencies(rope, CAPACITY, self._read_vector))
        scratch = device.allocate((plan.scratch_bytes,), np.uint8)
        self._step = Step(stages, self.placement, self._resident, scratch, (CAPACITY, _OUTPUTS))
        self._inputs = np.zeros((), self._step.inputs.dtype)
        self._head = parts[-1]

    def load(self, part: Part) -> None:
        self.part = part
        self._pack(self._tensors)
        self.launches: list[Launch] = self._step.lower(part.stages)
        if part is self._head:
            self.launches.pop()  # The draw of tokens.
        self._program = self.device.record(self.launches)

    @contextmanager
    def replacing(self, name: str, tensor: Tensor) -> Iterator[None]:
        """For a while, give one of the part's tensors other values in the same format."""
        spans = [self.placement.spans[w] for w in self.part.weights if w.tensor == name]
        places = [self.weights[span.start : span.stop] for span in spans]
        kept = [self.device.read(place) for place in places]
        self._pack({name: tensor})
        yield
        for place, packed in zip(places, kept, strict=True):
            self.device.write(place, packed)

    def run(self, batch: Batch, replay: Callable[[], None] | None = None) -> Batch:
        """Return the batch after the part. `replay` runs `launches` in some other way."""
        self._write(batch)
        replay = replay or self._program.replay
        if self.part is self._head:
            for _ in self._output_steps(batch, slice(None)):
                replay()
        else:
            replay()
        values = {
            value: batch.values[value] if value in batch.values else self._read(value, batch)
            for value in self.part.live
        }
        return Batch(batch.tokens, values)

    def logits(self, batch: Batch, positions: slice = slice(None)) -> Iterator[Array]:
        """Yield the logits at some positions of each text, a few rows at a time."""
        self._write(batch)
        for count in self._output_steps(batch, positions):
            self._program.replay()
            yield self.device.read(self._step.logits[:count])

    def _pack(self, tensors: Mapping[str, Tensor]) -> None:
        weights = [weight for weight in self.part.weights if weight.tensor in tensors]
        for piece in pieces(self.placement, weights):
            offset, packed = pack_piece(tensors, self.placement, piece)
            self.device.write(self.weights.view(packed.shape, packed.dtype, offset), packed)

    def _read_vector(self, vector: Vector) -> Array:
        (piece,) = pieces(self.placement, [vector])
        return pack_piece(self._tensors, self.placement, piece)[1]

    def _output_steps(self, batch: Batch, positions: slice) -> Iterator[int]:
        """Ask the step for some positions' logits, a few at a time, and yield how many they are."""
        rows = np.arange(batch.tokens.size).reshape(batch.tokens.shape)[:, positions].ravel()
        for start in range(0, len(rows), _OUTPUTS):
            taken = rows[start : start + _OUTPUTS]
            self._inputs["rows"][: len(taken)], self._inputs["output_count"] = taken, len(taken)
            self.device.write(self._step.inputs, self._inputs)
            yield len(taken)

    def _write(self, batch: Batch) -> None:
        (texts, length), count = batch.tokens.shape, batch.tokens.size
        self._inputs["count"] = count
        self._inputs["tokens"][:count] = batch.tokens.ravel()
        sequences, positions = np.divmod(np.arange(count), length)
        self._inputs["sequences"][:count], self._inputs["positions"][:count] = sequences, positions
        self.device.write(self._step.inputs, self._inputs)
        table = np.zeros(self._resident.page_table.shape, np.int32)
        table[:texts, : batch.pages // texts] = np.arange(batch.pages).reshape(texts, -1)
        self.device.write(self._resident.page_table, table)
        for value in self.part.inputs:
            for buffer, part in zip(self._homes(value, batch), batch.values[value], strict=True):
                self.device.write(buffer, part)

    def _read(self, value: Node, batch: Batch) -> Array:
        return np.stack([self.device.read(buffer) for buffer in self._homes(value, batch)])

    def _homes(self, value: Node, batch: Batch) -> list[Buffer]:
        """Of a stage that keeps keys and values, later layers need its share of each page."""
        if not isinstance(value, QkvStage):
            return [self._step.value(value)[: batch.tokens.size]]
        kv = self._step.kv(value)
        pages, layers, *shape = kv.pool.shape
        shares = kv.pool.view((pages * layers, *shape))
        return [shares[page * layers + kv.layer :][:1] for page in range(batch.pages)]
