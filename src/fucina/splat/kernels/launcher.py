"""Turns a contract into a launch on one backend: its source, its constants and its grid."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, get_args

from fucina.device import Buffer, Contract, Grid, Kernel, Launch
from fucina.device.buffer import ceil_div
from fucina.device.kernel import Constant
from fucina.errors import InputError
from fucina.splat.kernels import contracts, layout


@dataclass(frozen=True)
class Variants:
    """Forms of a stage that give the same results up to rounding. The defaults are the fastest."""

    backward: Literal["tile", "warp", "pixel"] = "tile"
    """How far a GPU adds up a splat's gradient before any atomic. The CPU uses no atomic."""
    adam: Literal["fused", "separate"] = "fused"

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) not in (choices := get_args(field.type)):
                raise InputError(f"The variants of {field.name} are {', '.join(choices)}.")


@dataclass(frozen=True)
class Shapes:
    """How a backend cuts up the work."""

    suffix: str
    tile_width: int
    tile_height: int
    patch: int
    """The side of the squares in which the loss is computed."""
    digit_bits: int
    """Of one pass of a sort."""
    depth_chunk: int
    """Keys that one task or block sorts by depth,"""
    tile_chunk: int
    """and by tile."""


SHAPES = {
    "cpu": Shapes(".c", 8, 64, patch=64, digit_bits=11, depth_chunk=16384, tile_chunk=65536),
    "cuda": Shapes(".cu", 8, 8, patch=32, digit_bits=8, depth_chunk=2048, tile_chunk=4096),
}
EMIT_CHUNK = 256
_DIGITS = 1 << SHAPES["cuda"].digit_bits
BACKWARD_RUN = 16
"""Splats whose sums a warp finishes together. On an H100, 8 takes a quarter longer."""

# The source of each kernel, and the threads of a block on a GPU.
_SOURCES = {
    contracts.PROJECT: ("mapped", 128),
    contracts.COUNT_DIGITS: ("sort", _DIGITS),
    contracts.SCAN_DIGITS: ("sort", _DIGITS),
    contracts.SCATTER_DIGITS: ("sort", _DIGITS),
    contracts.COUNT_PAIRS: ("pairs", EMIT_CHUNK),
    contracts.SCAN_PAIRS: ("pairs", 512),
    contracts.EMIT_PAIRS: ("pairs", EMIT_CHUNK),
    contracts.FIND_TILE_STARTS: ("mapped", 64),
    contracts.ORDER_TILES: ("order_tiles", 1024),
    contracts.BLEND_FORWARD: ("blend", 32),
    contracts.LOSS: ("loss", 256),
    contracts.BLEND_BACKWARD: ("blend", 32),
    contracts.PROJECT_BACKWARD: ("mapped", 128),
    contracts.ADAM: ("mapped", 128),
    contracts.FINISH_STEP: ("mapped", 32),
    contracts.SURVEY: ("mapped", 128),
    contracts.RESAMPLE: ("mapped", 128),
}
_LAYOUT = {
    name: getattr(layout, name)
    for name in (
        *("GROUP", "HARMONICS", "MEANS", "SCALES", "QUATS", "OPACITY", "SH", "PARAMETER_ROWS"),
        *("SECOND_MOMENTS", "MOMENT_ROWS", "SCORE", "EXTENT", "STATISTICS_ROWS"),
        *("HIDDEN", "NOISE_SHARPNESS"),
    )
}


class Launcher:
    def __init__(self, backend: str, variants: Variants | None = None) -> None:
        self.variants = variants or Variants()
        self.shapes = SHAPES[backend]
        self.on_gpu = backend != "cpu"
        self._folder = Path(__file__).parent / backend

    def kernel(self, contract: Contract, **constants: Constant) -> Kernel:
        """A source may hold several kernels: a constant named after the one wanted picks it."""
        stem, threads = _SOURCES[contract]
        common: dict[str, Constant] = {
            contract.name.upper(): True,
            "KERNEL_NAME": contract.name,
            "ON_GPU": self.on_gpu,
            "THREADS": threads,
            "TILE_WIDTH": self.shapes.tile_width,
            "TILE_HEIGHT": self.shapes.tile_height,
        }
        source = self._folder / f"{stem}{self.shapes.suffix}"
        return Kernel(contract, source, _LAYOUT | common | constants)


def over_blocks(kernel: Kernel, blocks: int, /, **arguments: Buffer | int | None) -> Launch:
    return kernel.bind(Grid((blocks,), _SOURCES[kernel.contract][1]), **arguments)


def over_items(kernel: Kernel, items: int, /, **arguments: Buffer | int | None) -> Launch:
    """Bind a kernel that has a GPU thread for each item."""
    return over_blocks(kernel, ceil_div(items, _SOURCES[kernel.contract][1]), **arguments)
