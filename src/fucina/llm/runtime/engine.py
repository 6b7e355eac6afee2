"""One model on one or two devices. A step takes any mix of prompt chunks and single tokens."""

from bisect import bisect_left
from collections import abc
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from fucina.device import Buffer, Program
from fucina.device.buffer import Array
from fucina.errors import CapacityError, NumericalError
from fucina.llm.compiler.graph import Graph
from fucina.llm.compiler.passes import fuse
from fucina.llm.formats import Format
from fucina.llm.kernels import Backend
from fucina.llm.kernels.operations import NOT_FINITE
from fucina.llm.runtime.memory import Limits, output_buckets
from fucina.llm.runtime.pages import PageBook, Sequence
from fucina.llm.runtime.parts import Part, Planner
from fucina.llm.runtime.placement import Placement
from fucina.llm.runtime.sampling import Draw
from fucina.llm.runtime.segments import record_step
from fucina.llm.runtime.state import StateStore
from fucina.llm.runtime.step import Step
from fucina.progress import log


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
    steps: list[Step]  # One for each part.
    inputs: list[Array]  # The host's copies of their `inputs`.
    program: Program

    @property
    def head(self) -> Step:
        return self.steps[-1]


class Engine:
    """Plans the memory, loads the weights with `load_weights`, and then runs steps.

    It is for one thread at a time. Token ids must already be checked against the vocabulary.
    Of a split model, `device`, `placement` and `plan` are those of the part that has the head.
    """

    def __init__(
        self,
        graph: Graph,
        formats: abc.Mapping[str, Format],
        backend: Backend,
        load_weights: abc.Callable[[Placement], Buffer],
        limits: Limits,
    ) -> None:
        self.vocabulary = graph.vocabulary
        self.stages = fuse(graph)
        layout = Planner(self.stages, formats, limits, graph.context).layout(backend)
        self.split = layout.split
        if self.split:
            log.info("Split: %s", self.split)
        self.parts = [Part(self.stages, *part, load_weights) for part in layout.parts]
        head = self.parts[-1]
        self.device, self.placement, self.plan = head.device, head.placement, head.plan
        self._devices = {backend.device, *(part.device for part in self.parts)}
        self._resident = head.resident
        self._buckets = [part.placement.backend.buckets for part in self.parts]
        self.max_tokens = min(buckets[-1] for buckets in self._buckets)
        self.max_outputs = min(output_buckets(part.placement.backend)[-1] for part in self.parts)
        self.max_adjustments = head.resident.adjustments.shape[0]
        self.asynchronous = all(part.device.asynchronous for part in self.parts)

        plans = [part.plan for part in self.parts]
        self.pages = PageBook(min(p.pool_shape[0] for p in plans), min(p.sequences for p in plans))
        self.state = StateStore(self.pages, [part.home for part in self.parts if part.home.layers])
        self._recordings: dict[tuple[tuple[int, int], ...], _Recording] = {}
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
        self._describe_draws(recording, draws)
        if len(self.parts) > 1:  # The lookup may be on the other device.
            chunks = [self._fed_by_host(chunk) for chunk in chunks]
        for step, inputs in zip(recording.steps, recording.inputs, strict=True):
            self._describe_tokens(inputs, chunks)
            step.backend.device.write(step.inputs, inputs)
        for token, draw, length in _fed_runs(chunks):
            tokens = recording.head.tokens[token : token + length]
            self.device.copy(tokens, self._resident.drawn[draw : draw + length])
        self._last, self._draws = recording, len(draws)
        recording.program.replay()
        read = self.device.read_later(recording.head.drawn)
        for chunk in chunks:
            chunk.sequence.length += len(chunk.tokens)
        return lambda: read().tolist()[: len(draws)]

    def logits(self, rows: slice = slice(None)) -> Array:
        """Return the logits of the last step's draws, as they were before any adjustment."""
        return self.device.read(self._last.head.logits[: self._draws][rows])

    def record_all(self) -> None:
        """Compile and record every size of step now, so that no later step waits for that."""
        sizes = sorted({size for buckets in self._buckets for size in buckets})
        for count, outputs in product(sizes, repeat=2):
            if count <= self.max_tokens and outputs <= min(count, self.max_outputs):
                self._recording(count, outputs)

    def close(self) -> None:
        """Stop the device that it was given, and any that it opened."""
        for device in self._devices:
            device.close()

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
        sizes = tuple(
            (buckets[bisect_left(buckets, count)], buckets[bisect_left(buckets, outputs)])
            for buckets in self._buckets
        )
        if sizes not in self._recordings:
            steps = [part.step(size) for part, size in zip(self.parts, sizes, strict=True)]
            inputs = [np.zeros((), step.inputs.dtype) for step in steps]
            self._recordings[sizes] = _Recording(steps, inputs, record_step(self.stages, steps))
        return self._recordings[sizes]

    def _fed_by_host(self, chunk: Chunk) -> Chunk:
        if chunk.fed is None:
            return chunk
        (token,) = self.device.read(self._resident.drawn[chunk.fed : chunk.fed + 1]).tolist()
        return chunk._replace(tokens=[token, *chunk.tokens[1:]], fed=None)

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
        settings, tables, first = recording.inputs[-1]["settings"], [], 0
        for row, draw in enumerate(draws):
            settings[row] = draw.settings(first)
            if draw.adjustments is not None:
                tables.append(draw.adjustments)
                first += len(draw.adjustments)
            if draw.mask is not None:
                self.device.write(recording.head.masks[row : row + 1], draw.mask[None])
        if tables:
            self.device.write(self._resident.adjustments[:first], np.concatenate(tables))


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
