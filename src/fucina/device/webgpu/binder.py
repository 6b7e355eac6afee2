"""Turns launches into dispatches: a pipeline and a bind group for each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import wgpu

from fucina.device.buffer import ALIGNMENT, round_up
from fucina.device.kernel import ContractError, Launch
from fucina.device.webgpu import native
from fucina.device.webgpu.gpu import WebGpu
from fucina.device.webgpu.memory import GpuMemory
from fucina.device.webgpu.native import Dispatch
from fucina.device.webgpu.queue import Queue
from fucina.device.webgpu.shader import ENTRY_POINT, Binding, Shader
from fucina.errors import CapacityError, UnsupportedError
from fucina.progress import progress
from fucina.sizes import format_bytes

MARGIN = 16 * ALIGNMENT
"""Bytes that are bound on each side of a view. A driver may drop a write outside a binding, and
then no guard band would show it."""
_MOST_BLOCKS = 65535


class _Window(NamedTuple):
    """What is bound for a view, which begins `start` elements into it."""

    buffer: Any
    offset: int
    size: int
    start: int


class _Pipeline(NamedTuple):
    handle: Any
    layout: Any


class _Plan(NamedTuple):
    launch: Launch
    shader: Shader
    windows: list[_Window]
    writable: frozenset[str]


class Binder:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._limits = queue.device.limits
        self._shaders: dict[tuple[Path, str, int], Shader] = {}
        self._pipelines: dict[tuple[Shader, frozenset[str]], _Pipeline] = {}
        self._absent = queue.new_buffer(MARGIN)

    def bind(self, device: WebGpu, launches: Sequence[Launch]) -> list[list[Dispatch]]:
        """Return the dispatches of each launch. They hold until the queue's memory next moves."""
        moves = None
        while moves != self._queue.moves:
            moves = self._queue.moves
            plans = [self._plan(device, launch) for launch in launches]
        if missing := {(plan.shader, plan.writable) for plan in plans} - self._pipelines.keys():
            with progress("Compiling kernels", len(missing)) as advance:
                for key in missing:
                    self._pipelines[key] = self._compile(*key)
                    advance(1)
        records = [
            (index, first, plan.shader.pack(plan.launch, first, [w.start for w in plan.windows]))
            for index, plan in enumerate(plans)
            for first in range(0, plan.launch.grid.blocks[0], _MOST_BLOCKS)
        ]
        slot = round_up(max((len(packed) for *_, packed in records), default=1), ALIGNMENT)
        uniforms = self._queue.new_buffer(slot * max(len(records), 1), wgpu.BufferUsage.UNIFORM)
        content = b"".join(packed.ljust(slot, b"\0") for *_, packed in records)
        self._queue.write(uniforms, 0, np.frombuffer(content, np.uint8))
        dispatches: list[list[Dispatch]] = [[] for _ in plans]
        for place, (index, first, _) in enumerate(records):
            operands = _Window(uniforms, place * slot, slot, 0)
            dispatches[index].append(self._dispatch(plans[index], operands, first))
        return dispatches

    def _plan(self, device: WebGpu, launch: Launch) -> _Plan:
        kernel, grid = launch.kernel, launch.grid
        if min(*grid.blocks, grid.threads) < 1 or max(grid.blocks[1:], default=1) > _MOST_BLOCKS:
            raise ContractError(f"{kernel.name}: {device.name} cannot launch {grid}")
        if grid.threads > device.most_threads:
            raise UnsupportedError(
                f"The kernel {kernel.name} needs workgroups of {grid.threads} threads, "
                f"and {device.name} has {device.most_threads}."
            )
        key = kernel.source, kernel.text, grid.threads
        if key not in self._shaders:
            self._shaders[key] = Shader(kernel, grid.threads, device)
        shader = self._shaders[key]
        windows = [self._window(device, launch, binding) for binding in shader.bindings]
        # WebGPU lets a dispatch either read a buffer or write it, whatever the ranges.
        bound = list(zip(shader.bindings, windows, strict=True))
        written = {window.buffer for binding, window in bound if binding.written}
        writable = frozenset(binding.name for binding, window in bound if window.buffer in written)
        return _Plan(launch, shader, windows, writable)

    def _window(self, device: WebGpu, launch: Launch, binding: Binding) -> _Window:
        if (view := launch.buffers.get(binding.operand)) is None:
            return _Window(self._absent, 0, MARGIN, 0)
        label = f"{launch.kernel.name}.{binding.operand}"
        if view.nbytes > device.largest_operand:
            raise CapacityError(
                f"{label} would have {format_bytes(view.nbytes)}, and a kernel on {device.name} "
                f"can be given {format_bytes(device.largest_operand)} in one buffer."
            )
        assert isinstance(view.memory, GpuMemory)
        piece = view.memory.piece_with(view.offset, view.nbytes)
        offset = view.offset - piece.origin
        alignment = self._limits["min-storage-buffer-offset-alignment"]
        for start in range(round_up(max(offset - MARGIN, 0), alignment), offset + 1, alignment):
            if (offset - start) % binding.stride == 0:
                end = min(round_up(offset + view.nbytes + MARGIN, 16), piece.buffer.size)
                return _Window(piece.buffer, start, end - start, (offset - start) // binding.stride)
        raise ContractError(f"{label} is not aligned for {binding.element}")

    def _compile(self, shader: Shader, writable: frozenset[str]) -> _Pipeline:
        device = self._queue.device
        kinds = ["storage" if b.name in writable else "read-only-storage" for b in shader.bindings]
        layout = device.create_bind_group_layout(
            entries=[
                {"binding": index, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for index, kind in enumerate(["uniform", *kinds])
            ]
        )
        try:
            module = native.shader_module(device, shader.text(writable))
            handle = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": module, "entry_point": ENTRY_POINT},
            )
        except wgpu.GPUError as error:
            raise shader.explained(error.message) from None
        return _Pipeline(handle, layout)

    def _dispatch(self, plan: _Plan, operands: _Window, first_block: int) -> Dispatch:
        pipeline = self._pipelines[plan.shader, plan.writable]
        entries = [
            {"binding": index, "resource": {"buffer": w.buffer, "offset": w.offset, "size": w.size}}
            for index, w in enumerate([operands, *plan.windows])
        ]
        bind_group = self._queue.device.create_bind_group(layout=pipeline.layout, entries=entries)
        x, y, z = (*plan.launch.grid.blocks, 1, 1)[:3]
        return Dispatch(pipeline.handle, bind_group, (min(x - first_block, _MOST_BLOCKS), y, z))
