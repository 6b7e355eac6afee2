"""What every pass over a model needs: its parts, its tensors in any format, and the quantiser."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from fucina.device.buffer import Array
from fucina.device.cpu import CpuDevice
from fucina.llm.artifact import rounding, stream
from fucina.llm.calibration.guides import guides_from
from fucina.llm.calibration.moments import Collector
from fucina.llm.calibration.parts import split_model
from fucina.llm.calibration.runner import Batch, Runner
from fucina.llm.compiler.passes import fuse
from fucina.llm.families import Tensor
from fucina.llm.formats import Q8_0, Format
from fucina.llm.quantiser import Guide, Quantiser, guide_by_squares
from fucina.llm.sources import Source

Guides = Mapping[str, list[Guide | None]]
"""By tensor, a guide for each of its matrices, or None where no token reached that."""

_CHUNK_WEIGHTS = 2**22
_ROWS_PER_THREAD = 64


class Workbench:
    """`squares`, from an importance matrix, guide whatever no text has reached."""

    def __init__(self, source: Source, squares: Mapping[str, Array], device: CpuDevice) -> None:
        self.source, self._squares, self._device = source, squares, device
        self.parts = split_model(fuse(source.graph))
        self.quantiser = Quantiser(device)

    def runner(self, tensors: Mapping[str, Tensor]) -> Runner:
        """Return a runner of the model with these tensors in place of the source's."""
        own = {name: self.tensor_as(name) for name in self.source.graph.weights}
        return Runner(self.parts, own | dict(tensors), self._device)

    def fast_runner(self, names: Collection[str], format: Format = Q8_0) -> Runner:
        """A fine format stands in for these tensors: as good for statistics as floats, and faster.

        Rows that do not divide into its blocks get Q8_0.
        """
        fits = {
            name: self.source.tensors[name].shape[-1] % format.block_size == 0 for name in names
        }
        return self.runner({n: self.tensor_as(n, format if fits[n] else Q8_0) for n in names})

    def tensor_as(self, name: str, format: Format | None = None) -> Tensor:
        """Return a source's tensor that is checked, and rounded plainly, as it is read."""
        tensor, label = self.source.tensors[name], stream.label_of(self.source, name)
        wanted = format or tensor.format

        def read(first: int, count: int) -> Array:
            rows = tensor.read(first, count)
            if wanted == tensor.format or not wanted.quantised:
                return rounding.convert(rows, tensor.format, wanted, label)
            values = rounding.searchable(rows, tensor.format, wanted, label)
            return self.quantiser.quantise(values, wanted, Guide(trials=1)).rows()

        return replace(tensor, format=wanted, read=read)

    def observe(
        self, runner: Runner, batches: list[Batch], names: set[str], advance: Callable[[int], None]
    ) -> Guides:
        """Take batches through the loaded part, in place, and return guides for its products."""
        if not batches:
            return {}
        collector = Collector(runner, self.quantiser, names)
        for index, batch in enumerate(batches):
            batches[index] = runner.run(batch, collector.replay)
            advance(1)
        distinct = dict.fromkeys(collector.moments.values())
        guides = {moments: guides_from(moments, self.quantiser) for moments in distinct}
        return {name: guides[moments] for name, moments in collector.moments.items()}

    def guided_rows(
        self, name: str, format: Format, guides: Guides
    ) -> Iterator[tuple[Array, Guide]]:
        """Yield a tensor's values, some rows at a time, each with the best guide that there is."""
        tensor, label = self.source.tensors[name], stream.label_of(self.source, name)
        weights = max(_CHUNK_WEIGHTS, _ROWS_PER_THREAD * self._device.threads * tensor.shape[-1])
        for expert, span in enumerate(stream.matrices(tensor)):
            guide = guides[name][expert] if name in guides else None
            if guide is None:
                squares = self._squares[name][expert] if name in self._squares else None
                guide = guide_by_squares(squares)
            for rows in stream.chunks(tensor, span, weights):
                yield rounding.searchable(rows, tensor.format, format, label), guide
