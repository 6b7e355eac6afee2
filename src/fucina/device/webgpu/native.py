"""The calls that `wgpu`'s Python classes lack, or make too slowly for a step.

They go to the C library that it bundles. No other file reaches into its private parts.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from wgpu.backends.wgpu_native import _api, ffi, lib, lib_path

from fucina.device.buffer import Array
from fucina.errors import DeviceError

_checked: Any = _api.libf
"""The library's functions, wrapped to raise the errors that it reports."""

# These only append to a list. Called this way they keep the GIL, which is slow to win back.
_holding = ctypes.PyDLL(lib_path)
_set_pipeline = _holding.wgpuComputePassEncoderSetPipeline
_set_bind_group = _holding.wgpuComputePassEncoderSetBindGroup
_dispatch = _holding.wgpuComputePassEncoderDispatchWorkgroups
_set_pipeline.restype = _set_bind_group.restype = _dispatch.restype = None
_NO_OFFSETS = ctypes.c_size_t(0)


class Dispatch:
    def __init__(self, pipeline: Any, bind_group: Any, blocks: tuple[int, int, int]) -> None:
        self._owners = pipeline, bind_group
        self.arguments = (_pointer(pipeline._internal), _pointer(bind_group._internal), *blocks)


class Stamps(NamedTuple):
    """Two places in a query set: for the start of a pass, and for its end."""

    query_set: Any
    first: int


def compute_pass(encoder: Any, dispatches: Sequence[Dispatch], stamps: Stamps | None) -> None:
    descriptor = ffi.new("WGPUComputePassDescriptor *")
    if stamps:
        places = [ffi.NULL, stamps.query_set._internal, stamps.first, stamps.first + 1]
        descriptor.timestampWrites = writes = ffi.new("WGPUPassTimestampWrites *", places)  # noqa: F841
    handle = _checked.wgpuCommandEncoderBeginComputePass(encoder._internal, descriptor)
    try:
        address = _pointer(handle)
        for dispatch in dispatches:
            pipeline, bind_group, x, y, z = dispatch.arguments
            _set_pipeline(address, pipeline)
            _set_bind_group(address, 0, bind_group, _NO_OFFSETS, None)
            _dispatch(address, x, y, z)
        _checked.wgpuComputePassEncoderEnd(handle)
    finally:
        lib.wgpuComputePassEncoderRelease(handle)


def submit(device: Any, commands: Any) -> int:
    """Return the submission's number, by which it can be awaited apart from later ones."""
    handles = ffi.new("WGPUCommandBuffer[]", [commands._internal])
    return int(_checked.wgpuQueueSubmitForIndex(device.queue._internal, 1, handles))


def wait(device: Any, submission: int) -> None:
    _checked.wgpuDevicePoll(device._internal, True, ffi.new("WGPUSubmissionIndex *", submission))


def _note_status(status: int, message: Any, place: Any, unused: Any) -> None:
    ffi.cast("int *", place)[0] = status


_ON_MAPPED = ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", _note_status)


def read_staged(device: Any, staging: Any, submission: int, offset: int, target: Array) -> None:
    """Wait for the submission that fills a mappable buffer, and copy bytes out of it."""
    status, handle = ffi.new("int *"), staging._internal
    callback = [ffi.NULL, lib.WGPUCallbackMode_AllowProcessEvents, _ON_MAPPED, status, ffi.NULL]
    wait(device, submission)  # First, so that an interrupt leaves no callback behind.
    try:
        _checked.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, staging.size, callback)
    finally:
        wait(device, submission)
    if status[0] != lib.WGPUMapAsyncStatus_Success:
        raise DeviceError("The GPU's memory could not be read: its driver may have reset it.")
    mapped = ffi.buffer(lib.wgpuBufferGetConstMappedRange(handle, 0, staging.size), staging.size)
    target[:] = np.frombuffer(mapped, np.uint8, len(target), offset)
    _checked.wgpuBufferUnmap(handle)


def shader_module(device: Any, text: str) -> Any:
    """Build it without a counter in each loop, which keeps drivers from unrolling any, and
    without clamped indices, which would hide an overrun from the guard bands."""
    code = ffi.new("char[]", encoded := text.encode())
    source = ffi.new("WGPUShaderSourceWGSL *")
    source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    source.code.data, source.code.length = code, len(encoded)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(source, "chain")])
    handle = _checked.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
    return _api.GPUShaderModule("", handle, device)


def seconds_per_tick(device: Any) -> float:
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) * 1e-9


def subgroup_sizes(adapter: Any) -> range:
    info = ffi.new("WGPUAdapterInfo *")
    lib.wgpuAdapterGetInfo(adapter._internal, info)
    sizes = range(info.subgroupMinSize or 4, (info.subgroupMaxSize or 128) + 1)
    lib.wgpuAdapterInfoFreeMembers(info[0])
    return sizes


def _pointer(handle: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(int(ffi.cast("uintptr_t", handle)))
