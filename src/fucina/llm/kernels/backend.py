"""What the runtime needs of a backend's language-model kernels."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from fucina.device import Device, Launch
from fucina.device.buffer import Allocate, Array
from fucina.evidence.variants import Choices
from fucina.llm.formats import FORMATS, Q8_0, Format
from fucina.llm.kernels.operations import Operation, Product
from fucina.llm.kernels.unfused import unfuse
from fucina.llm.kernels.variants import stages

Workspace = Allocate
"""Gives buffers that hold anything at first, and last for the launches of one operation."""

PACK_ROWS = 128
"""A matrix may be packed in pieces of any multiple of this many rows, laid end to end."""


class Backend(ABC):
    layout: str
    """Names the packed layouts and their version. A deployment is rebuilt when this changes."""
    buckets: tuple[int, ...]
    """The token capacities that steps are recorded for, ascending."""
    transposed_keys: bool
    """Whether a head's page of keys is `[size, PAGE]`; see `KvLayer`."""
    formats: Collection[Format] = tuple(FORMATS.values())
    """The weight formats that its kernels take."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.choices = Choices(stages(device.backend))
        """Its variants. They may be set until the first operation is lowered."""
        self.lowered: list[tuple[Operation, list[Launch]]] | None = None
        """If it is a list, `launches` adds to it."""

    def launches(self, operation: Operation, workspace: Workspace) -> list[Launch]:
        """Lower an operation: whole, or in parts if fusion is off."""
        parts = [operation]
        if isinstance(operation, Product) and self.choices["fusion"] == "off":
            parts = unfuse(operation, workspace)
        lowered = [(part, self.lower(part, workspace)) for part in parts]
        if self.lowered is not None:
            self.lowered += lowered
        return [launch for _, launches in lowered for launch in launches]

    def runs_as(self, weight_format: Format) -> Format:
        """Return the format that weights are deployed in: their own, if the kernels take it."""
        return weight_format if weight_format in self.formats else Q8_0

    @abstractmethod
    def packed_bytes(self, weight_format: Format, rows: int, columns: int) -> int:
        """Return the size of a packed matrix, a multiple of 16."""

    @abstractmethod
    def pack(self, weight_format: Format, blocks: Array) -> Array:
        """Rearrange GGUF rows, uint8 `[rows, row bytes]`, into flat bytes with the same values."""

    @abstractmethod
    def lower(self, operation: Operation, workspace: Workspace) -> list[Launch]:
        """Return the launches of an operation. Its buffers may have no memory behind them yet."""
