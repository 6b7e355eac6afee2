"""Collects the second moments of the inputs of a part's products, for each expert apart."""

from dataclasses import dataclass, replace

import numpy as np

from fucina.device import Buffer, Launch, Program
from fucina.device.buffer import Array
from fucina.device.cpu.memory import lend
from fucina.errors import CapacityError
from fucina.llm.calibration.runner import Runner
from fucina.llm.compiler.graph import Matrix
from fucina.llm.quantiser import Quantiser
from fucina.llm.quantiser.contracts import SPAN
from fucina.sizes import format_bytes

_LOUDEST = 16.0
"""An input counts for at most so many typical ones. A text's first token can be a million."""


@dataclass(frozen=True, eq=False)
class Moments:
    """Weighted sums over the inputs x of a product, for each of its matrices."""

    products: Array  # float32 [matrices, columns, columns]: of weight * xxᵀ; the upper triangles
    weights: Array  # float64 [matrices]
    squares: Array  # float64 [matrices]: of weight²

    @property
    def samples(self) -> Array:
        """How many inputs of equal weight would tell as much."""
        samples: Array = self.weights**2 / np.maximum(self.squares, 1e-300)
        return samples


@dataclass(frozen=True)
class _Tap:
    program: Program
    """The launches since the last tap, up to a product that leaves its input in `values`."""
    product: Launch
    values: Array
    route: Launch | None
    moments: Moments


class Collector:
    """Its `replay` runs the runner's part, and adds to the `moments` of the `wanted` tensors."""

    def __init__(self, runner: Runner, quantiser: Quantiser, wanted: set[str]) -> None:
        self._device, self._quantiser = runner.device, quantiser
        self.moments: dict[str, Moments] = {}
        self._taps: list[_Tap] = []
        pending: list[Launch] = []
        route, needed = None, 0
        for launch in runner.launches:
            route = launch if "shares" in launch.buffers else route
            matrices = _matrices(launch, runner)
            names = {matrix.tensor for matrix in matrices} & (wanted - self.moments.keys())
            if not names:
                pending.append(launch)
                continue
            product, values = _exposing_input(launch)
            count, columns = max(matrices[0].experts, 1), matrices[0].columns
            needed += 4 * (count + 1) * columns**2  # One more for a factor.
            if needed > (free := self._device.free_bytes()):
                raise CapacityError(
                    f"Calibrating {min(names)} needs {format_bytes(needed)} for the moments of its "
                    f"inputs, but {format_bytes(free)} are free. An --imatrix needs far less."
                )
            products = np.zeros((count, columns, columns), np.float32)
            moments = Moments(products, np.zeros(count), np.zeros(count))
            self.moments |= dict.fromkeys(sorted(names), moments)
            program = self._device.record([*pending, product])
            routed = route if matrices[0].experts else None
            self._taps.append(_Tap(program, product, values, routed, moments))
            pending = []
        self._rest = self._device.record(pending)

    def replay(self) -> None:
        for tap in self._taps:
            tap.program.replay()
            self._add(tap)
        self._rest.replay()

    def _add(self, tap: _Tap) -> None:
        inputs = tap.values[: self._count(tap.product.buffers["count"])]
        energies = np.einsum("ij,ij->i", inputs, inputs)
        limit = max(_LOUDEST * np.median(energies), np.float32(1e-30))
        weights = limit / np.maximum(energies, limit)
        spans = np.array([(0, 0, len(inputs))], SPAN)
        if tap.route is not None:
            spans = self._expert_spans(tap.product)
            weights *= self._shares(tap.route) ** 2  # An expert's errors are scaled by its share.
        self._quantiser.add_moments(tap.moments.products, lend(inputs), np.sqrt(weights), spans)
        tap.moments.weights[spans["matrix"]] += np.add.reduceat(weights, spans["first"])
        tap.moments.squares[spans["matrix"]] += np.add.reduceat(weights**2, spans["first"])

    def _expert_spans(self, product: Launch) -> Array:
        """An expert's blocks of slots are adjacent."""
        count = self._count(product.buffers["block_count"])
        blocks = self._device.read(product.buffers["blocks"][:count])
        experts, starts = np.unique(blocks["expert"], return_index=True)
        counts = np.add.reduceat(blocks["count"], starts)
        return np.array(list(zip(experts, blocks["first"][starts], counts, strict=True)), SPAN)

    def _shares(self, route: Launch) -> Array:
        """Return the share of each slot's expert in its token."""
        count = self._count(route.buffers["count"])
        slots = self._device.read(route.buffers["slot_of_choice"][:count]).ravel()
        shares = np.empty(len(slots), np.float32)
        shares[slots] = self._device.read(route.buffers["shares"][:count]).ravel()
        return shares

    def _count(self, buffer: Buffer) -> int:
        return int(self._device.read(buffer)[0])


def _matrices(launch: Launch, runner: Runner) -> list[Matrix]:
    """Return the matrices that a launch multiplies its input by."""
    if "FLOAT_INPUT" not in launch.kernel.constants:  # Only products have that switch.
        return []
    offsets = {b.offset for b in launch.buffers.values() if b.memory is runner.weights.memory}
    return [
        weight
        for weight in runner.part.weights
        if isinstance(weight, Matrix) and runner.placement.spans[weight].start in offsets
    ]


def _exposing_input(launch: Launch) -> tuple[Launch, Array]:
    """Return a product that also keeps its input as floats, and the array that gets them."""
    values = np.empty((int(launch.numbers["capacity"]), launch.buffers["x"].shape[1]), np.float32)
    scalars = {name: launch.numbers[name] for name in launch.kernel.contract.scalars}
    buffers = {**launch.buffers, "values": lend(values)}
    kernel = replace(launch.kernel, constants={**launch.kernel.constants, "FLOAT_INPUT": True})
    return kernel.bind(launch.grid, **buffers, **scalars), values
