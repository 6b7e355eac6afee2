"""Turns a contract into a launch on one backend: its source, its constants and its grid."""

from dataclasses import dataclass
from pathlib import Path

from fucina.device import Buffer, Contract, Grid, Kernel, Launch
from fucina.device.buffer import ceil_div
from fucina.device.kernel import Constant
from fucina.evidence.variants import SOURCE_SUFFIXES, Choices
from fucina.splat.kernels import contracts, layout
from fucina.splat.kernels.variants import stages


@dataclass(frozen=True)
class Shapes:
    """How a backend cuts up the work."""

    tile_width: int
    tile_height: int
    patch: int
    """The side of the squares in which the loss is computed."""
    digit_bits: int
    """Of one pass of a sort."""
    depth_chunk: int
    """Keys that one task or block sorts by depth."""
    tile_chunk: int
    """The same for the sorts of pairs."""

    def tiles(self, width: int, height: int) -> int:
        return ceil_div(width, self.tile_width) * ceil_div(height, self.tile_height)


SHAPES = {
    "cpu": Shapes(8, 64, patch=64, digit_bits=11, depth_chunk=16384, tile_chunk=65536),
    "cuda": Shapes(8, 8, patch=32, digit_bits=8, depth_chunk=2048, tile_chunk=4096),
    # Within 32 KB of workgroup memory.
    "webgpu": Shapes(8, 8, patch=28, digit_bits=8, depth_chunk=2048, tile_chunk=2048),
}
EMIT_CHUNK = 256
"""Splats whose pairs one task or block counts and lists."""
_DIGITS = 1 << SHAPES["cuda"].digit_bits
BACKWARD_RUN = 16
"""Splats whose sums a warp finishes together."""

# The source of each kernel, and the threads of a block on a GPU.
_SOURCES = {
    contracts.PROJECT: ("mapped", 128),
    contracts.COUNT_DIGITS: ("sort", _DIGITS),
    contracts.SCAN_DIGITS: ("sort", _DIGITS),
    contracts.SCATTER_DIGITS: ("sort", _DIGITS),
    contracts.COUNT_PAIRS: ("pairs", EMIT_CHUNK),
    contracts.SCAN_PAIRS: ("pairs", 512),
    contracts.EMIT_PAIRS: ("pairs", EMIT_CHUNK),
    contracts.APPEND_PAIRS: ("pairs", EMIT_CHUNK),
    contracts.TOTAL_CLAIMS: ("mapped", 32),
    contracts.KEY_BY_DEPTH: ("mapped", 256),
    contracts.KEY_BY_TILE: ("mapped", 256),
    contracts.FIND_TILE_STARTS: ("mapped", 64),
    contracts.ORDER_TILES: ("order_tiles", 1024),
    contracts.BLEND_FORWARD: ("blend", 32),
    contracts.LOSS: ("loss", 256),
    contracts.SSIM_FORWARD: ("loss", 256),
    contracts.SSIM_BACKWARD: ("loss", 256),
    contracts.ADJUST: ("adjust", 256),
    contracts.ADJUST_BACKWARD: ("adjust", 256),
    contracts.FIT_EXPOSURE: ("mapped", 32),
    contracts.BLEND_BACKWARD: ("blend", 32),
    contracts.PROJECT_BACKWARD: ("mapped", 128),
    contracts.ADAM: ("mapped", 128),
    contracts.FINISH_STEP: ("mapped", 32),
    contracts.SURVEY: ("mapped", 128),
    contracts.RESAMPLE: ("mapped", 128),
}
_WEBGPU_THREADS = {contracts.SCAN_DIGITS: 64, contracts.SCAN_PAIRS: 256, contracts.ORDER_TILES: 256}
_LAYOUT = {
    name: getattr(layout, name)
    for name in (
        *("GROUP", "HARMONICS", "MEANS", "SCALES", "QUATS", "OPACITY", "SH", "PARAMETER_ROWS"),
        *("SECOND_MOMENTS", "MOMENT_ROWS", "SCORE", "EXTENT", "STATISTICS_ROWS"),
        *("HIDDEN", "NOISE_SHARPNESS"),
    )
}


class Launcher:
    """Gives a backend's kernels in the chosen variants.

    With `antialias`, a splat loses as much opacity as the dilation adds to its area.
    """

    def __init__(
        self, backend: str, choices: Choices | None = None, antialias: bool = False
    ) -> None:
        self.antialias = antialias
        self.backend, self.choices = backend, choices or Choices(stages(backend))
        self._packs = self.choices["splats"] == "f16"
        self.footprint = layout.PACKED_FOOTPRINT if self._packs else layout.FOOTPRINT
        self.shapes = SHAPES[backend]
        self.on_gpu = backend != "cpu"
        self._folder = Path(__file__).parent / backend

    def kernel(self, contract: Contract, **constants: Constant) -> Kernel:
        """A source may hold several kernels: a constant named after the one wanted picks it."""
        stem, threads = _SOURCES[contract]
        if self.backend == "webgpu":  # It cannot include the headers in `shared`.
            stem = contract.name if stem in ("mapped", "blend") else stem
            threads = _WEBGPU_THREADS.get(contract, threads)
        common: dict[str, Constant] = {
            contract.name.upper(): True,
            "KERNEL_NAME": contract.name,
            "ON_GPU": self.on_gpu,
            "THREADS": threads,
            "TILE_WIDTH": self.shapes.tile_width,
            "TILE_HEIGHT": self.shapes.tile_height,
        }
        names = {operand.name for operand in contract.operands}
        if "footprints" in names:
            common |= {"STORED_FOOTPRINT": self.footprint, "PACKED_SPLATS": self._packs}
        if contract in (contracts.PROJECT, contracts.PROJECT_BACKWARD):
            common["ANTIALIAS"] = self.antialias
        if "logits" in names:
            common["HOST_DECAY"] = self.choices["decay"] == "host"
        source = self._folder / f"{stem}{SOURCE_SUFFIXES[self.backend]}"
        return Kernel(contract, source, _LAYOUT | common | constants)


def _threads(kernel: Kernel) -> int:
    threads = kernel.constants["THREADS"]
    assert isinstance(threads, int)
    return threads


def over_blocks(kernel: Kernel, blocks: int, /, **arguments: Buffer | int | None) -> Launch:
    """Bind a kernel to so many blocks of a GPU. The CPU has no grid, and ignores them."""
    return kernel.bind(Grid((blocks,), _threads(kernel)), **arguments)


def over_items(kernel: Kernel, items: int, /, **arguments: Buffer | int | None) -> Launch:
    """Bind a kernel that has a GPU thread for each item."""
    return over_blocks(kernel, ceil_div(items, _threads(kernel)), **arguments)
