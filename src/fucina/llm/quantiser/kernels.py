"""Runs the quantiser's kernels on NumPy's own arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fucina.device import Buffer, Kernel, Launch
from fucina.device.buffer import Array, Shape
from fucina.device.cpu import CpuDevice
from fucina.device.cpu.memory import lend
from fucina.llm.formats import Format
from fucina.llm.kernels.blocks import CODINGS, Fields
from fucina.llm.quantiser import contracts, searches
from fucina.llm.quantiser.guide import Guide
from fucina.llm.quantiser.packing import join_blocks

GRAM_DEPTH, FACTOR_DEPTH = 192, 96
_FOLDER = Path(__file__).parent
_WIDE = {"MAX_LANES": 16, "FLOATS_ONLY": True}
GRAM = Kernel(contracts.GRAM, _FOLDER / "gram.c", {**_WIDE, "DEPTH": GRAM_DEPTH})
FACTOR = Kernel(contracts.FACTOR, _FOLDER / "factor.c", {**_WIDE, "DEPTH": FACTOR_DEPTH})


@dataclass(frozen=True)
class Rounded:
    """A matrix in a block format, and each row's loss by the measure of its guide."""

    format: Format
    fields: Fields
    losses: Array

    def rows(self) -> Array:
        """Return the bytes that GGUF stores, as `[rows, row bytes]`."""
        return join_blocks(self.format, self.fields)


@dataclass
class Quantiser:
    """It is for one thread at a time."""

    device: CpuDevice
    _workspace: Buffer | None = field(default=None, init=False)

    def quantise(self, values: Array, format: Format, guide: Guide) -> Rounded:
        """Round finite float32 `[rows, columns]` to one of the `SEARCHED` formats."""
        outputs = {name: np.empty(*kind) for name, kind in output_types(format, values).items()}
        buffers = {name: lend(array) for name, array in outputs.items()}
        workspace = self._scratch((self.device.threads, 2, values.shape[1], contracts.STRIP))
        self.device.run(bind_quantise(values, format, guide, lend, workspace=workspace, **buffers))
        return as_rounded(format, outputs)

    def add_moments(self, matrices: Array, inputs: Buffer, factors: Array, spans: Array) -> None:
        """Add XᵀX to the upper triangle of each span's matrix, for its rows X of the inputs.

        Each row is multiplied by its factor first.
        """
        strips = self._scratch((inputs.shape[1], GRAM_DEPTH))
        arrays = {"factors": lend(factors), "spans": lend(spans), "matrices": lend(matrices)}
        self.device.run(GRAM.bind(inputs=inputs, strips=strips, **arrays))

    def factor(self, matrix: Array, diagonal: Array, order: Array) -> Array:
        """Return RᵀDR of a positive definite matrix, reordered, as D on the diagonal and R above.

        The matrix is read above its diagonal, which is given apart.
        """
        result = np.empty_like(matrix)
        arrays = {"matrix": matrix, "diagonal": diagonal, "order": order, "result": result}
        buffers = {name: lend(array) for name, array in arrays.items()}
        self.device.run(FACTOR.bind(strips=self._scratch((len(order), FACTOR_DEPTH)), **buffers))
        return result

    def _scratch(self, shape: Shape) -> Buffer:
        nbytes = 4 * int(np.prod(shape))
        if self._workspace is None or self._workspace.nbytes < nbytes:
            self._workspace = self.device.allocate((nbytes,), np.uint8)
        return self._workspace.view(shape, np.float32)


@cache
def quantise_kernel(format: Format, feedback: bool) -> Kernel:
    constants = {**_WIDE, **searches.constants(format), "FEEDBACK": feedback}
    return Kernel(contracts.QUANTISE, _FOLDER / "quantise.c", constants)


def bind_quantise(
    values: Array, format: Format, guide: Guide, upload: Callable[[Array], Buffer], **rest: Buffer
) -> Launch:
    """Return the launch that quantises `values`. `rest` are its outputs and its workspace."""
    columns = values.shape[1]
    search = searches.search(format, guide.trials, guide.probes)
    inputs = {
        "weights": values,
        "order": np.arange(columns, dtype=np.int32) if guide.order is None else guide.order,
        "importance": np.ones(columns, "f4") if guide.importance is None else guide.importance,
        "triangle": guide.triangle,
        "trials": search.trials,
        "probes": search.probes,
    }
    given = {name: array for name, array in inputs.items() if array is not None}
    buffers = {name: upload(np.ascontiguousarray(array)) for name, array in given.items()}
    kernel = quantise_kernel(format, guide.triangle is not None)
    return kernel.bind(**buffers, **rest, emphasis=guide.emphasis)


def output_types(format: Format, values: Array) -> dict[str, tuple[Shape, DTypeLike]]:
    coding, (rows, columns) = CODINGS[format.name], values.shape
    types: dict[str, tuple[Shape, DTypeLike]] = {
        "codes": ((rows, columns), np.uint8),
        "losses": ((rows,), np.float32),
    }
    for name in ("scales", "minimums")[: 1 + coding.has_minimum]:
        types[name] = (rows, columns // format.block_size), np.float16
        if format.block_size > coding.group:
            types[f"group_{name}"] = (rows, columns // coding.group), np.int8
    return types


def as_rounded(format: Format, outputs: dict[str, Array]) -> Rounded:
    blocks = outputs["scales"].shape
    fields = {
        name: array if array.dtype == np.float16 else array.reshape(*blocks, -1)
        for name, array in outputs.items()
        if name != "losses"
    }
    return Rounded(format, Fields(**fields), outputs["losses"])
