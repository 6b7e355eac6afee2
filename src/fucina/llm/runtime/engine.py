"""One model on one device. A step takes any mix of prompt chunks and single tokens."""

from bisect import bisect_left
from collections import abc
from dataclasses import dataclass

import numpy as np

from fucina.device import Buffer, Program
from fucina.device.buffer import Array
from fucina.errors import CapacityError, NumericalError
from fucina.llm.compiler.graph import Graph, Rope
from fucina.llm.compiler.passes import fuse
from fucina.llm.formats import Format
from fucina.llm.kernels import Backend
from fucina.llm.kernels.operations import NOT_FINITE
from fucina.llm.runtime.memory import Limits, output_buckets, plan_memory, resident_buffers
from fucina.llm.runtime.pages import PageBook, Sequence
from fucina.llm.runtime.placement import Placement
from fucina.llm.runtime.sampling import Draw
from fucina.llm.runtime.step import Step


@dataclass(frozen=True)
class Chunk:
    """Tokens that continue a sequence. The last `len(draws)` of them each get logits and a draw."""

    sequence: Sequence
    tokens: abc.Sequence[int]
    draws: abc.Sequence[Draw] = ()


@dataclass(frozen=True, eq=False)
class Submitted:
    """A step that the device may still be running."""

    draws: int
    read: abc.Callable[[], Array]

    def tokens(self) -> list[int]:
        """Wait for the step, and return the tokens that it drew."""
        drawn: list[int] = self.read().tolist()[: self.draws]
        if NOT_FINITE in drawn:
            raise NumericalError(
                "No token can be chosen: the logits hold NaN or infinity, or every token is "
                "forbidden. The weights may be damaged (`fucina verify` checks a file), or the "
                "keys and values may pass the range of float16 (try kv f32)."
            )
        return drawn


@dataclass(frozen=True)
class _Recording:
    step: Step
    program: Program
    inputs: Array  # The host's copy of `step.inputs`.


class Engine:
    """Plans the memory, loads the weights with `load_weights`, and then runs steps.

    It is for one thread at a time. Token ids must already be checked against the vocabulary.
    """

    def __init__(
        self,
        graph: Graph,
        formats: abc.Mapping[str, Format],
        backend: Backend,
        load_weights: abc.Callable[[Placement], Buffer],
        limits: Limits,
    ) -> None:
        self.device = device = backend.device
        self.vocabulary = graph.vocabulary
        self.stages = fuse(graph)
        self.placement = placement = Placement(self.stages, formats, backend)
        self._buckets = backend.buckets
        self._output_buckets = output_buckets(backend)
        self.max_tokens, self.max_outputs = self._buckets[-1], self._output_buckets[-1]

        self.plan = plan = plan_memory(self.stages, placement, limits, graph.context)
        self.pages = PageBook(plan.pool_shape[0], plan.sequences)
        weights = load_weights(placement)
        self._resident = resident_buffers(
            self.stages, plan, weights, device.allocate, device.reserve
        )
        for rope, buffer in self._resident.frequencies.items():
            device.write(buffer, self._frequencies(rope))
        self._scratch = device.allocate((plan.scratch_bytes,), np.uint8)
        self._recordings: dict[tuple[int, int], _Recording] = {}
        self._last = self._recording(1, 1)
        self._submitted: Submitted | None = None

    def step(self, chunks: abc.Sequence[Chunk]) -> list[int]:
        """Extend each chunk's sequence, and return the tokens drawn, in order.

        If this raises, every sequence keeps the length that it had.
        """
        submitted = self.submit(chunks)
        try:
            return submitted.tokens()
        except BaseException:
            for chunk in chunks:
                self.pages.rewind(chunk.sequence, chunk.sequence.length - len(chunk.tokens))
            raise

    def submit(self, chunks: abc.Sequence[Chunk], feed: Submitted | None = None) -> Submitted:
        """Start a step without waiting for it. The draws of `feed` replace its first tokens."""
        count = sum(len(chunk.tokens) for chunk in chunks)
        draws = [draw for chunk in chunks for draw in chunk.draws]
        recording = self._recording(count, len(draws))
        self._make_room(chunks)
        self._describe_tokens(recording.inputs, chunks)
        self._describe_draws(recording, draws)
        if feed is not None and feed is not self._submitted:  # Another step has overwritten them.
            recording.inputs["tokens"][: feed.draws] = feed.tokens()
        self.device.write(recording.step.inputs, recording.inputs)
        if feed is not None and feed is self._submitted:
            self.device.copy(
                recording.step.tokens[: feed.draws], self._resident.drawn[: feed.draws]
            )
        self._last, self._submitted = recording, None
        recording.program.replay()
        self._submitted = Submitted(len(draws), self.device.read_later(recording.step.drawn))
        for chunk in chunks:
            chunk.sequence.length += len(chunk.tokens)
        return self._submitted

    def logits(self) -> Array:
        """Return the logits of the last step's draws, as they were before any adjustment."""
        rows = self._submitted.draws if self._submitted else 0
        return self.device.read(self._last.step.logits[:rows])

    @property
    def last_program(self) -> Program:
        """The last step, which can be replayed or timed until the next one."""
        return self._last.program

    def _make_room(self, chunks: abc.Sequence[Chunk]) -> None:
        lengths = {chunk.sequence: chunk.sequence.length + len(chunk.tokens) for chunk in chunks}
        if len(lengths) < len(chunks) or any(len(c.draws) > len(c.tokens) for c in chunks):
            raise ValueError("a sequence has one chunk in a step, and a token at most one draw")
        if (longest := max(lengths.values())) > self.plan.context:
            raise CapacityError(
                f"A sequence of {longest:,} tokens is past the context of {self.plan.context:,}."
            )
        grown = self.pages.make_room(lengths)
        try:
            for sequence in grown:
                self.device.commit(self._resident.pool[: self.pages.high_water])
                row = self._resident.page_table[sequence.slot : sequence.slot + 1]
                self.device.write(row.view((len(sequence.pages),)), np.array(sequence.pages, "i4"))
        except BaseException:
            for sequence in grown:  # Else a later step would trust pages that the device lacks.
                self.pages.rewind(sequence, sequence.length)
            raise

    def _recording(self, count: int, outputs: int) -> _Recording:
        if not (0 < count <= self.max_tokens and outputs <= self.max_outputs):
            raise ValueError(f"a step cannot take {count} tokens with {outputs} draws")
        size = (
            self._buckets[bisect_left(self._buckets, count)],
            self._output_buckets[bisect_left(self._output_buckets, outputs)],
        )
        if size not in self._recordings:
            step = Step(self.stages, self.placement, self._resident, self._scratch, size)
            program = self.device.record(step.lower(self.stages))
            self._recordings[size] = _Recording(step, program, np.zeros((), step.inputs.dtype))
        return self._recordings[size]

    @staticmethod
    def _describe_tokens(inputs: Array, chunks: abc.Sequence[Chunk]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        rows: list[int] = []
        for chunk in chunks:
            sequence, count = chunk.sequence, len(chunk.tokens)
            tokens += chunk.tokens
            positions += range(sequence.length, sequence.length + count)
            slots += [sequence.slot] * count
            rows += range(len(tokens) - len(chunk.draws), len(tokens))
        columns = {"tokens": tokens, "positions": positions, "sequences": slots, "rows": rows}
        for name, values in columns.items():
            inputs[name][: len(values)] = values
        inputs["count"], inputs["output_count"] = len(tokens), len(rows)

    def _describe_draws(self, recording: _Recording, draws: abc.Sequence[Draw]) -> None:
        settings, tables, first = recording.inputs["settings"], [], 0
        for row, draw in enumerate(draws):
            settings[row] = draw.settings(first)
            if draw.adjustments is not None:
                tables.append(draw.adjustments)
                first += len(draw.adjustments)
            if draw.mask is not None:
                self.device.write(recording.step.masks[row : row + 1], draw.mask[None])
        if tables:
            self.device.write(self._resident.adjustments[:first], np.concatenate(tables))

    def _frequencies(self, rope: Rope) -> Array:
        frequencies = rope.base ** (-np.arange(0, rope.size, 2) / rope.size) / rope.scale
        if rope.divisors is None:
            return frequencies
        divisors = self.device.read(self.placement.vector(self._resident.weights, rope.divisors))
        with np.errstate(all="ignore"):  # A damaged divisor shows in the logits, as an error.
            return np.divide(frequencies, divisors, out=frequencies)
