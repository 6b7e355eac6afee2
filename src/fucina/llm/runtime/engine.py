"""One model on one device. A step takes any mix of prompt chunks and single tokens."""

from bisect import bisect_left
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fucina.device import Buffer, Program
from fucina.device.buffer import Array
from fucina.errors import CapacityError, NumericalError
from fucina.llm.compiler.graph import Graph, Vector
from fucina.llm.compiler.passes import fuse
from fucina.llm.compiler.rotary import frequencies
from fucina.llm.formats import Format
from fucina.llm.kernels import Backend
from fucina.llm.kernels.operations import NOT_FINITE
from fucina.llm.runtime.memory import Limits, output_buckets, plan_memory, resident_buffers
from fucina.llm.runtime.pages import PageBook, Sequence
from fucina.llm.runtime.placement import Placement
from fucina.llm.runtime.sampling import Draw
from fucina.llm.runtime.state import Home, StateStore
from fucina.llm.runtime.step import Step


class Chunk(NamedTuple):
    """Tokens that continue a sequence. The last `len(draws)` of them each get logits and a draw.

    With `fed`, that draw of the step before replaces the first token, without the host seeing it.
    """

    sequence: Sequence
    tokens: abc.Sequence[int]
    draws: abc.Sequence[Draw] = ()
    fed: int | None = None


def no_choice() -> NumericalError:
    """Return the error that a draw of `NOT_FINITE` stands for."""
    return NumericalError(
        "No token can be chosen: the logits hold NaN or infinity, or every token is "
        "forbidden. The weights may be damaged (`fucina verify` checks a file), or the "
        "keys and values may pass the range of float16 (try kv f32)."
    )


Submitted = abc.Callable[[], list[int]]
"""Waits for a step that the device may still be running, and returns its draws."""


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
            device.write(buffer, frequencies(rope, plan.context, self._read_vector))
        resident = self._resident
        home = Home(device, resident.pool, resident.page_table, resident.states)
        self.state = StateStore(self.pages, [home])
        self.max_adjustments = resident.adjustments.shape[0]
        self.asynchronous = device.asynchronous
        self._scratch = device.allocate((plan.scratch_bytes,), np.uint8)
        self._recordings: dict[tuple[int, int], _Recording] = {}
        self._last = self._recording(1, 1)
        self._draws = 0

    def step(self, chunks: abc.Sequence[Chunk]) -> list[int]:
        """Extend each chunk's sequence, and return the tokens drawn, in order.

        If this raises, every sequence keeps the length that it had.
        """
        submitted = self.submit(chunks)
        try:
            if NOT_FINITE in (drawn := submitted()):
                raise no_choice()
        except BaseException:
            for chunk in chunks:
                self.pages.rewind(chunk.sequence, chunk.sequence.length - len(chunk.tokens))
            raise
        return drawn

    def submit(self, chunks: abc.Sequence[Chunk]) -> Submitted:
        """Start a step without waiting for it."""
        count = sum(len(chunk.tokens) for chunk in chunks)
        draws = [draw for chunk in chunks for draw in chunk.draws]
        recording = self._recording(count, len(draws))
        self._make_room(chunks)
        self._describe_tokens(recording.inputs, chunks)
        self._describe_draws(recording, draws)
        self.device.write(recording.step.inputs, recording.inputs)
        for token, draw, length in _fed_runs(chunks):
            tokens = recording.step.tokens[token : token + length]
            self.device.copy(tokens, self._resident.drawn[draw : draw + length])
        self._last, self._draws = recording, len(draws)
        recording.program.replay()
        read = self.device.read_later(recording.step.drawn)
        for chunk in chunks:
            chunk.sequence.length += len(chunk.tokens)
        return lambda: read().tolist()[: len(draws)]

    def logits(self, rows: slice = slice(None)) -> Array:
        """Return the logits of the last step's draws, as they were before any adjustment."""
        return self.device.read(self._last.step.logits[: self._draws][rows])

    def record_all(self) -> None:
        """Compile and record every size of step now, so that no later step waits for that."""
        for count in self._buckets:
            for outputs in self._output_buckets:
                if outputs <= count:
                    self._recording(count, outputs)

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
        self.state.make_room(lengths)

    def _recording(self, count: int, outputs: int) -> _Recording:
        if not (0 < count <= self.max_tokens and outputs <= self.max_outputs):
            raise ValueError(f"a step cannot take {count} tokens with {outputs} draws")
        size = (
            self._buckets[bisect_left(self._buckets, count)],
            self._output_buckets[bisect_left(self._output_buckets, outputs)],
        )
        if size not in self._recordings:
            step = Step(self.stages, self.placement, self._resident, self._scratch, size)
            program = self.placement.backend.choices.record(self.device, step.lower(self.stages))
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

    def _read_vector(self, vector: Vector) -> Array:
        return self.device.read(self.placement.vector(self._resident.weights, vector))


def _fed_runs(chunks: abc.Sequence[Chunk]) -> list[list[int]]:
    """Return the first token, first draw and length of each run that one copy can feed."""
    runs: list[list[int]] = []
    token, expected = 0, None
    for chunk in chunks:
        if chunk.fed is not None:
            if (token, chunk.fed) == expected:
                runs[-1][2] += 1
            else:
                runs.append([token, chunk.fed, 1])
            expected = token + 1, chunk.fed + 1
        token += len(chunk.tokens)
    return runs
