"""Buffers, kernel contracts, compilation, and recorded steps, on every backend."""

from fucina.device.base import Device, Program
from fucina.device.buffer import Buffer
from fucina.device.contract import (
    Contract,
    Tolerance,
    reads,
    record_type,
    scratch,
    updates,
    writes,
)
from fucina.device.kernel import Grid, Kernel, Launch
from fucina.device.selection import open_device

__all__ = [
    "Buffer",
    "Contract",
    "Device",
    "Grid",
    "Kernel",
    "Launch",
    "Program",
    "Tolerance",
    "open_device",
    "reads",
    "record_type",
    "scratch",
    "updates",
    "writes",
]
