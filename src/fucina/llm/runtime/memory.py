"""Plans a model's memory before any of it is taken, and chooses the context that fits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fucina.device import Buffer, Device
from fucina.device.buffer import Allocate, Shape, ceil_div, unbacked
from fucina.errors import CapacityError, InputError, UnsupportedError
from fucina.llm.compiler.stages import DeltaStage, QkvStage, Stage, TurnsStage
from fucina.llm.kernels import Backend
from fucina.llm.kernels.operations import ADJUSTMENT, PAGE
from fucina.llm.runtime.caches import CacheLayout
from fucina.llm.runtime.placement import Placement, weights_of
from fucina.llm.runtime.split import Offload
from fucina.llm.runtime.step import Resident, Step
from fucina.sizes import format_bytes

KV_TYPES: dict[str, type[np.generic]] = {"f16": np.float16, "f32": np.float32, "q8_0": np.uint8}
MAX_HEAD_SIZE = 512
MAX_OUTPUTS = 128
"""No step gives more rows of logits: each is as long as the vocabulary."""
_DEFAULT_SHARE = 0.9
"""The part of the spare memory that a context chosen by default may fill."""
_SHARED_CONTEXTS, _SHARED_SHARE = 16, 0.5
"""For replies side by side, the pool grows to so many contexts, within this part of the same."""
_STATES_SHARE = 0.25
"""Recurrent states take at most this part of the spare memory, or else there are just two."""


@dataclass
class Limits:
    """What an engine is sized for. Its sequences share a pool of at least `contexts` contexts."""

    context: int | None = None
    kv: str = "f16"
    sequences: int = 128
    contexts: int = 1
    memory: int | None = None
    """The most bytes to plan for, where that is less than the device has free."""
    offload: Offload | None = None
    """Without it, a model that a GPU cannot hold is refused."""

    def __post_init__(self) -> None:
        if not isinstance(self.kv, str) or self.kv.lower() not in KV_TYPES:
            raise InputError(f"kv must be one of {', '.join(KV_TYPES)}, not {self.kv!r}.")
        self.kv = self.kv.lower()
        if self.context is not None:
            if not isinstance(self.context, int | np.integer) or self.context < 1:
                raise InputError(f"context must be a count of tokens, not {self.context!r}.")
            self.context = int(self.context)


@dataclass(frozen=True)
class MemoryPlan:
    """What one device is to hold of a model."""

    context: int
    pool_shape: Shape  # [pages, elements]
    kv_type: np.dtype[Any]
    sequences: int
    weight_bytes: int
    scratch_bytes: int
    state_length: int = 0  # The float32 elements of one sequence's recurrent state.

    @property
    def state_bytes(self) -> int:
        return 4 * self.sequences * self.state_length

    @property
    def kv_bytes(self) -> int:
        return math.prod(self.pool_shape) * self.kv_type.itemsize

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.scratch_bytes + self.kv_bytes + self.state_bytes


def output_buckets(backend: Backend) -> list[int]:
    return [bucket for bucket in backend.buckets if bucket <= MAX_OUTPUTS]


def plan_memory(
    stages: Sequence[Stage], placement: Placement, limits: Limits, longest: int
) -> MemoryPlan:
    """Plan for `limits.context` tokens, or for as many up to `longest` as the device holds."""
    if limits.context is not None and limits.context > longest:
        raise InputError(
            f"A context of {limits.context:,} tokens is more than this model's {longest:,}."
        )
    for stage in stages:
        _check_head_size(stage, limits.kv)
    caches, kv_type = CacheLayout(placement.stages), np.dtype(KV_TYPES[limits.kv])
    page_length, state_bytes = caches.page_length(kv_type), 4 * caches.state_length
    bytes_per_page = limits.contexts * page_length * kv_type.itemsize  # One in each context.
    weight_bytes = placement.device_bytes

    def plan(context: int, sequences: int, scratch_bytes: int) -> MemoryPlan:
        pool_shape = (limits.contexts * ceil_div(context, PAGE), page_length)
        sizes = weight_bytes, scratch_bytes, caches.state_length
        return MemoryPlan(context, pool_shape, kv_type, sequences, *sizes)

    device = placement.backend.device
    free = device.free_bytes() if limits.memory is None else min(device.free_bytes(), limits.memory)
    # A kernel is given the whole pool, and all the states.
    bindable = device.largest_operand // bytes_per_page * PAGE
    if (limits.context or 1) > bindable:
        raise _past_binding(device, limits.context or PAGE, bindable)
    # Scratch grows with the context, so it is measured for the longest that could be chosen.
    ceiling = limits.context or min(longest, bindable, max(1, free // bytes_per_page) * PAGE)
    scratch_bytes = _measure_scratch(stages, placement, plan(ceiling, limits.sequences, 0))
    spare = free - weight_bytes - scratch_bytes
    sequences = limits.sequences
    if state_bytes:
        for_states = min(int(_STATES_SHARE * spare), device.largest_operand)
        sequences = min(sequences, max(2, for_states // state_bytes))
        spare -= sequences * state_bytes
    fitting = max(0, int(_DEFAULT_SHARE * spare) // bytes_per_page * PAGE)
    chosen = plan(limits.context or min(ceiling, max(fitting, PAGE)), sequences, scratch_bytes)
    if chosen.kv_bytes > spare:
        raise _too_large(chosen, free, fitting)
    return _with_shared_pool(chosen, min(int(_SHARED_SHARE * spare), device.largest_operand))


def _with_shared_pool(plan: MemoryPlan, most_bytes: int) -> MemoryPlan:
    """Grow the pool for replies side by side, as far as `most_bytes` allow."""
    pages, page_length = plan.pool_shape
    wanted = min(plan.sequences, _SHARED_CONTEXTS) * ceil_div(plan.context, PAGE)
    affordable = most_bytes // (plan.kv_bytes // pages)
    return replace(plan, pool_shape=(max(pages, min(wanted, affordable)), page_length))


def _past_binding(device: Device, context: int, bindable: int) -> CapacityError:
    return CapacityError(
        f"The keys and values of a context of {context:,} tokens are more than the "
        f"{format_bytes(device.largest_operand)} that a kernel on {device.name} can be given in "
        f"one buffer. Those of {bindable:,} fit."
    )


def _too_large(plan: MemoryPlan, free: int, fitting: int) -> CapacityError:
    states = f"{format_bytes(plan.state_bytes)} of recurrent state, " if plan.state_bytes else ""
    mend = f"a context of {fitting:,} or less" if fitting else "a smaller quantisation or model"
    return CapacityError(
        f"This model needs {format_bytes(plan.total_bytes)} "
        f"({format_bytes(plan.weight_bytes)} of weights, "
        f"{format_bytes(plan.kv_bytes)} for a context of {plan.context:,} tokens, {states}"
        f"{format_bytes(plan.scratch_bytes)} of scratch), but the device has "
        f"{format_bytes(free)} free. Use {mend}."
    )


def _check_head_size(stage: Stage, kv: str) -> None:
    if isinstance(stage, DeltaStage):
        sizes = stage.rule.heads.key_size, stage.rule.heads.value_size
        if any(size % 16 for size in sizes):
            raise UnsupportedError(
                f"This model's recurrent heads have keys of {sizes[0]} and values of {sizes[1]} "
                "elements. Their kernels take multiples of 16."
            )
    if not isinstance(stage, QkvStage):
        return
    size = stage.heads.size
    step = 32 if kv == "q8_0" else 16 if stage.query_norm else 8
    if size % step or size > MAX_HEAD_SIZE:
        raise UnsupportedError(
            f"This model has attention heads of {size} elements. With {kv} keys and values, its "
            f"kernels take multiples of {step}, up to {MAX_HEAD_SIZE}."
        )


def resident_buffers(
    stages: Sequence[Stage],
    plan: MemoryPlan,
    weights: Buffer,
    allocate: Allocate,
    reserve: Allocate,
) -> Resident:
    ropes = [stage.rope for stage in stages if isinstance(stage, TurnsStage)]
    state_shape = (plan.sequences, plan.state_length)
    return Resident(
        weights,
        pool=reserve(plan.pool_shape, plan.kv_type),
        page_table=allocate((plan.sequences, ceil_div(plan.context, PAGE)), np.int32),
        # Penalties name at most the tokens in the pool, and biases the vocabulary once more.
        adjustments=allocate((plan.pool_shape[0] * PAGE + stages[-1].width,), ADJUSTMENT),
        drawn=allocate((MAX_OUTPUTS,), np.int32),
        frequencies={rope: allocate((rope.size // 2,), np.float64) for rope in ropes},
        states=reserve(state_shape, np.float32) if plan.state_length else None,
    )


def _measure_scratch(stages: Sequence[Stage], placement: Placement, plan: MemoryPlan) -> int:
    weights = unbacked((placement.size,), np.uint8)
    resident = resident_buffers(stages, plan, weights, unbacked, unbacked)
    scratch = unbacked((2**62,), np.uint8)
    most_outputs = output_buckets(placement.backend)[-1]
    kinds = {_kind(stage, placement): stage for stage in placement.stages}.values()
    # A step may pair any bucket with fewer outputs, so the two parts are bounded apart.
    buffers = workspace = 0
    for size in placement.backend.buckets:
        step = Step(stages, placement, resident, scratch, (size, min(size, most_outputs)))
        step.lower(kinds)
        buffers, workspace = max(buffers, step.buffer_bytes), max(workspace, step.workspace_bytes)
    return buffers + workspace


def _kind(stage: Stage, placement: Placement) -> tuple[object, ...]:
    """Layers repeat. Stages that differ only in their weights' values need the same workspace."""
    settings = [value for value in vars(stage).values() if isinstance(value, int | float | str)]
    weights = [(replace(w, tensor=""), placement.formats[w.tensor]) for w in weights_of(stage)]
    return type(stage), len(stage.inputs), *settings, *weights
