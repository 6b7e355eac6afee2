"""Binds a model's stages to buffers for one size of step, and lowers them to launches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fucina.device import Buffer, Launch
from fucina.device.buffer import ALIGNMENT, Shape, ceil_div, round_up
from fucina.llm.compiler import stages as s
from fucina.llm.compiler.arena import plan_arena
from fucina.llm.compiler.graph import HeadNorm, Linear, Matrix, Node, Norm, Rope, Vector
from fucina.llm.kernels import operations as ops
from fucina.llm.runtime.caches import CacheLayout
from fucina.llm.runtime.placement import Placement


@dataclass(frozen=True)
class Resident:
    """The buffers that outlast a step."""

    weights: Buffer
    pool: Buffer  # [pages, elements]
    page_table: Buffer
    adjustments: Buffer
    drawn: Buffer
    frequencies: dict[Rope, Buffer]
    states: Buffer | None = None  # [sequences, elements]: all that a sequence keeps besides pages


class Bump:
    """Cuts buffers from `space`, one after another."""

    def __init__(self, space: Buffer, start: int = 0) -> None:
        self._space = space
        self.end = start

    def __call__(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        start = self.end
        self.end = round_up(start + math.prod(shape) * np.dtype(dtype).itemsize, ALIGNMENT)
        return self._space.view(shape, dtype, start)


def input_type(capacity: int, outputs: int) -> np.dtype[np.void]:
    """All that the host says about a step, as one record that one copy carries."""
    per_token = [(name, np.int32, (capacity,)) for name in ("tokens", "positions", "sequences")]
    settings = "settings", ops.SAMPLING, (outputs,)  # First: WGSL aligns them to their size.
    counts = [(name, np.int32, (1,)) for name in ("count", "output_count")]
    return np.dtype([settings, *per_token, ("rows", np.int32, (outputs,)), *counts])


class Step:
    """The buffers for up to `capacity` tokens, of which up to `outputs` get logits and a draw.

    Everything but the resident buffers is cut from `scratch`, which all steps share.
    """

    def __init__(
        self,
        stages: Sequence[s.Stage],
        placement: Placement,
        resident: Resident,
        scratch: Buffer,
        size: tuple[int, int],
    ) -> None:
        self._placement, self._resident = placement, resident
        self.backend, self.stages = placement.backend, placement.stages
        self._capacity, outputs = size
        vocabulary = stages[-1].width
        cut = Bump(scratch)
        self.inputs = cut((), input_type(*size))
        self.drawn = resident.drawn[:outputs]
        self.masks = cut((outputs, ceil_div(vocabulary, 32)), np.uint32)
        self.logits = cut((outputs, vocabulary), np.float32)
        self._plan = plan_arena(stages)
        self._arena = cut((self._plan.size * self._capacity,), np.uint8)
        parts = {name: self._input(name) for name in ("count", "tokens", "positions", "sequences")}
        self._batch = ops.Batch(**parts, page_table=resident.page_table)
        self.tokens = self._batch.tokens
        self._caches = CacheLayout(placement.stages)

        self._scratch, self._head = scratch, stages[-1]
        self.buffer_bytes = cut.end
        self.workspace_bytes = 0
        """The most that an operation lowered so far uses of `scratch`, after the step's buffers."""

    def lower(self, stages: Iterable[s.Stage]) -> list[Launch]:
        """Return the launches of some of the model's stages. The last stage brings the draw."""
        launches = []
        for stage in stages:
            operations = self._head_and_draw() if stage is self._head else [self._operation(stage)]
            for operation in operations:
                workspace = Bump(self._scratch, self.buffer_bytes)
                launches += self.backend.launches(operation, workspace)
                self.workspace_bytes = max(self.workspace_bytes, workspace.end - self.buffer_bytes)
        return launches

    def _operation(self, stage: s.Stage) -> ops.Operation:
        batch, out = self._batch, self.value(stage)
        inputs = [self.value(value) for value in stage.inputs]
        match stage:
            case s.LookupStage():
                places = self._matrix(stage.position_table) if stage.position_table else None
                return ops.Lookup(batch, self._matrix(stage.table), stage.scale, places, out)
            case s.TurnsStage():
                frequencies = self._resident.frequencies[stage.rope]
                return ops.Turns(batch, frequencies, out, stage.rope.magnitude)
            case s.BlendStage():
                return self._blend(stage, inputs, out)
            case s.DeltaStage():
                return self._delta_rule(stage, inputs, out)
            case s.ProductStage():
                return self._product(stage, batch.count, out)
            case s.QkvStage():
                return ops.ProjectQkv(
                    batch,
                    inputs[0],
                    self._norm(stage.norm),
                    self._affine(stage.query),
                    self._affine(stage.key) if stage.key else None,
                    self._affine(stage.value) if stage.value else None,
                    turns=self.value(stage.turns) if stage.turns else None,
                    kv=self.kv(stage),
                    queries=out,
                    head_norms=self._head_norms(stage),
                    normed_values=stage.normed_values,
                )
            case s.AttendStage(inputs=[s.QkvStage() as qkv]):
                kv, sinks = self.kv(qkv), self._vector(stage.sinks) if stage.sinks else None
                return ops.Attend(batch, inputs[0], kv, stage.scale, stage.window, out, sinks)
            case s.ExpertsStage():
                return self._experts(stage, inputs[0], out)
        raise TypeError(f"{type(stage).__name__} has no operation")

    def _head_and_draw(self) -> list[ops.Operation]:
        assert isinstance(self._head, s.ProductStage)
        count, settings = self._input("output_count"), self._input("settings")
        adjustments = self._resident.adjustments
        return [
            self._product(self._head, count, self.logits, self._input("rows")),
            ops.Sample(count, self.logits, settings, adjustments, self.masks, self.drawn),
        ]

    def _product(
        self, stage: s.ProductStage, count: Buffer, out: Buffer, rows: Buffer | None = None
    ) -> ops.Product:
        return ops.Product(
            count,
            self.value(stage.inputs[0]),
            self._affine(stage.linear),
            out,
            norm=self._norm(stage.norm) if stage.norm else None,
            gate=self._affine(stage.gate) if stage.gate else None,
            activation=stage.activation,
            scale=stage.scale,
            accumulate=stage.overwritten is not None,
            rows=rows,
            cap=stage.cap,
        )

    def _blend(self, stage: s.BlendStage, inputs: list[Buffer], out: Buffer) -> ops.Blend:
        return ops.Blend(
            self._batch.count,
            inputs[0],
            out,
            norm=self._norm(stage.norm) if stage.norm else None,
            gate=None if stage.gate_first is None else inputs[1],
            gate_first=stage.gate_first or 0,
            residual=inputs[-1] if stage.added else None,
            scale=stage.scale,
            factor=self._vector(stage.factor) if stage.factor else None,
        )

    def _delta_rule(self, stage: s.DeltaStage, inputs: list[Buffer], out: Buffer) -> ops.DeltaRule:
        rule, (x, steps, strengths) = stage.rule, inputs
        assert self._resident.states
        return ops.DeltaRule(
            self._batch,
            rule.heads,
            x,
            steps,
            strengths,
            self._vector(rule.filters).view((rule.heads.taps, rule.heads.channels)),
            self._vector(rule.step_biases),
            self._vector(rule.rates),
            self._resident.states,
            self._caches.first_of_state[stage],
            out,
        )

    def _experts(self, stage: s.ExpertsStage, x: Buffer, out: Buffer) -> ops.MixExperts:
        experts = stage.experts
        biases = map(self._vector, vars(experts.biases).values()) if experts.biases else None
        return ops.MixExperts(
            self._batch.count,
            x,
            self._norm(stage.norm),
            self._matrix(experts.router),
            self._matrix(experts.gate),
            self._matrix(experts.up),
            self._matrix(experts.down),
            experts.used,
            experts.function,
            stage.scale,
            biases=ops.ExpertBiases(*biases) if biases else None,
            router_norm=self._norm(stage.router_norm) if stage.router_norm else None,
            router_scale=stage.router_scale,
            expert_scales=self._vector(experts.scales) if experts.scales else None,
            out=None if stage.in_place else out,
        )

    def _input(self, name: str) -> Buffer:
        assert self.inputs.dtype.fields
        field, offset, *_ = self.inputs.dtype.fields[name]
        return self.inputs.view(field.shape, field.base, offset)

    def value(self, node: Node) -> Buffer:
        offset = self._plan.offsets[node] * self._capacity
        return self._arena.view((self._capacity, node.width), np.float32, offset)

    def kv(self, stage: s.QkvStage) -> ops.KvLayer:
        return self._caches.layer(self._resident.pool, stage.cache)

    def _matrix(self, matrix: Matrix) -> ops.Weights:
        return self._placement.matrix(self._resident.weights, matrix)

    def _vector(self, vector: Vector) -> Buffer:
        return self._placement.vector(self._resident.weights, vector)

    def _affine(self, linear: Linear) -> ops.Affine:
        bias = self._vector(linear.bias) if linear.bias else None
        return ops.Affine(self._matrix(linear.matrix), bias)

    def _norm(self, norm: Norm | HeadNorm) -> ops.Normalisation:
        if isinstance(norm, HeadNorm):
            assert norm.weight
            return ops.Normalisation("rms", norm.epsilon, self._vector(norm.weight))
        bias = self._vector(norm.bias) if norm.bias else None
        return ops.Normalisation(norm.kind, norm.epsilon, self._vector(norm.weight), bias)

    def _head_norms(self, stage: s.QkvStage) -> tuple[ops.Normalisation, ops.Normalisation] | None:
        if stage.query_norm is None or stage.key_norm is None:
            return None
        return self._norm(stage.query_norm), self._norm(stage.key_norm)
