"""A model's parts, one for each device that it runs on, and the memory plan of each."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from fucina.device import Buffer, open_device
from fucina.device.buffer import Array
from fucina.errors import CapacityError
from fucina.llm.compiler.graph import Vector
from fucina.llm.compiler.rotary import frequencies
from fucina.llm.compiler.stages import DeltaStage, QkvStage, Stage, TurnsStage
from fucina.llm.formats import FORMATS, Format
from fucina.llm.kernels import Backend, backend_for
from fucina.llm.runtime.memory import Limits, MemoryPlan, plan_memory, resident_buffers
from fucina.llm.runtime.placement import Placement
from fucina.llm.runtime.split import Offload, choose_split
from fucina.llm.runtime.state import Home
from fucina.llm.runtime.step import Step
from fucina.sizes import format_bytes

_LEAST_CONTEXT = 4096
"""With no context given, stages leave the GPU until it has room for this one."""
_LEAST_SEQUENCES = 4
"""And for so many recurrent states, since prefixes are reused from copies of them."""
_DRIVER_BYTES = 256 << 20
"""What is left free for the kernels and graphs that the driver has yet to load."""


@dataclass(frozen=True)
class Layout:
    """What each device is to hold. The last has the head; all plans have one context."""

    parts: list[tuple[Placement, MemoryPlan]]
    split: str | None = None
    """What the CPU runs in place of the GPU, in a user's words."""


@dataclass(frozen=True)
class Planner:
    """Lays a model out, for contexts of up to `longest`, before any memory is taken."""

    stages: Sequence[Stage]
    formats: Mapping[str, Format]
    limits: Limits
    longest: int

    def layout(self, backend: Backend) -> Layout:
        """Plan for a device and, where that is a GPU and the limits allow, the CPU."""
        whole, offload = self._place(self.stages, backend), self.limits.offload
        on_gpu = backend.device.backend != "cpu"
        if on_gpu and offload:
            lacking = set(self.formats.values()) & (set(FORMATS.values()) - set(backend.formats))
            if lacking and offload.auto:
                return self._left_to_cpu(backend, lacking, offload)
            return self._within_budget(whole, offload)
        try:
            return Layout([(whole, self._plan(whole, self.limits.context, self.limits.memory))])
        except CapacityError as error:
            mend = " With `--gpu-memory SIZE`, what does not fit runs on the CPU." if on_gpu else ""
            raise CapacityError(f"{error}{mend}") from None

    @property
    def _least_context(self) -> int:
        return self.limits.context or min(self.longest, _LEAST_CONTEXT)

    def _left_to_cpu(self, gpu: Backend, lacking: set[Format], offload: Offload) -> Layout:
        whole = self._place(self.stages, backend_for(open_device("cpu", offload.threads)))
        words = (
            "the CPU runs the whole model, since the GPU has no kernels for "
            f"{', '.join(sorted(map(str, lacking)))}; `--device {gpu.device.backend}` widens "
            "those weights to Q8_0"
        )
        return Layout([(whole, self._plan_cpu(whole, None, words))], words)

    def _within_budget(self, whole: Placement, offload: Offload) -> Layout:
        gpu = whole.backend
        caps = gpu.device.free_bytes() - _DRIVER_BYTES, offload.gpu_memory, self.limits.memory
        budget = max(min(cap for cap in caps if cap is not None), 0)
        if self._fits(whole, budget):
            return Layout([(whole, self._plan(whole, self._context(whole, budget), budget))])

        cpu = backend_for(open_device("cpu", offload.threads))
        gpu = copy(gpu)  # It needs no scratch for steps that the CPU cannot take.
        gpu.buckets = tuple(size for size in gpu.buckets if size <= cpu.buckets[-1])
        split = choose_split(self.stages, lambda own: self._fits(self._place(own, gpu), budget))
        moved = self._place([stage for stage in self.stages if stage in split.on_cpu], cpu)
        kept = self._place([stage for stage in self.stages if stage not in split.on_cpu], gpu)
        context = self._context(kept, budget) if kept.stages else self.longest
        words = (
            f"with {format_bytes(budget)} of GPU memory, the CPU runs {split.description} "
            f"({format_bytes(moved.size)} of weights)"
        )
        # The part of an integrated GPU fills its budget, out of the memory that the CPU has free.
        shared = budget if gpu.device.shares_memory and kept.stages else 0
        left = max(cpu.device.free_bytes() - shared, 0)
        context = min(context, self._plan_cpu(moved, left, words).context)
        parts = [(moved, self._plan(moved, context, left))]
        if kept.stages:
            parts.append((kept, self._plan(kept, context, budget)))
            words += f", and the GPU the rest ({format_bytes(kept.size)})"
        return Layout(parts, words)

    def _place(self, own: Sequence[Stage], backend: Backend) -> Placement:
        return Placement(own, self.formats, backend, whole=len(own) == len(self.stages))

    def _plan(self, placement: Placement, context: int | None, memory: int | None) -> MemoryPlan:
        limits = replace(self.limits, context=context, memory=memory)
        return plan_memory(self.stages, placement, limits, self.longest)

    def _plan_cpu(self, placement: Placement, memory: int | None, why: str) -> MemoryPlan:
        try:
            return self._plan(placement, self.limits.context, memory)
        except CapacityError as error:
            raise CapacityError(f"The CPU has too little memory: {why}. {error}") from None

    def _fits(self, placement: Placement, budget: int) -> bool:
        try:
            plan = self._plan(placement, self._least_context, budget)
        except CapacityError:
            return False
        return plan.sequences >= min(self.limits.sequences, _LEAST_SEQUENCES)

    def _context(self, placement: Placement, budget: int) -> int:
        """A default context leaves some memory spare, but the least is known to fit."""
        return max(self._plan(placement, self.limits.context, budget).context, self._least_context)


class Part:
    """Some or all of a model's stages, loaded on one device."""

    def __init__(
        self,
        stages: Sequence[Stage],
        placement: Placement,
        plan: MemoryPlan,
        load_weights: Callable[[Placement], Buffer],
    ) -> None:
        self.placement, self.plan, self._stages = placement, plan, stages
        self.device = device = placement.backend.device
        self.resident = resident = resident_buffers(
            stages, plan, load_weights(placement), device.allocate, device.reserve
        )
        for stage in placement.stages:
            if isinstance(stage, TurnsStage):
                values = frequencies(stage.rope, plan.context, self._read_vector)
                device.write(resident.frequencies[stage.rope], values)
        layers = sum(isinstance(stage, QkvStage | DeltaStage) for stage in placement.stages)
        self.home = Home(device, resident.pool, resident.page_table, resident.states, layers)
        self._scratch = device.allocate((plan.scratch_bytes,), np.uint8)

    def step(self, size: tuple[int, int]) -> Step:
        return Step(self._stages, self.placement, self.resident, self._scratch, size)

    def _read_vector(self, vector: Vector) -> Array:
        return self.device.read(self.placement.vector(self.resident.weights, vector))
