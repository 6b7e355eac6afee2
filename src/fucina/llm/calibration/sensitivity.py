"""Measures what each tensor's rounding costs the model's predictions, in each format.

A probe is a text that meets one tensor rounded to four bits, and all others as they are. The change
that this makes to its part's results is amplified to a set size, so that it stands well above the
noise of the runtime's own rounding. The probe then goes through the remaining parts with all other
probes, and its KL divergence at the end is scaled back. A format's cost follows from its own error
on some of the tensor's rows, since small divergences grow as the square of the error.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fucina.device.buffer import Array
from fucina.llm.calibration.runner import Batch, batches
from fucina.llm.calibration.texts import Texts
from fucina.llm.calibration.workbench import Guides, Workbench
from fucina.llm.compiler.stages import QkvStage
from fucina.llm.families import Tensor
from fucina.llm.formats import Q4_0, Q8_0, Format
from fucina.llm.kernels.blocks import CODINGS
from fucina.llm.quality.scores import Predictions
from fucina.llm.quantiser.packing import join_blocks
from fucina.progress import progress

Costs = dict[str, dict[Format, float]]
"""By tensor and format, the mean KL divergence that it is expected to add."""

_DISTURBANCE = 0.1  # Of a token's residual, as a root mean square.
_MOST_GAIN = 300.0
_TRIED_PIECES, _TRIED_ROWS = 4, 32


@dataclass
class _Probe:
    tensor: str
    errors: dict[Format, float]
    """Each format's squared error, where that of the change in `batch` is 1."""
    batch: Batch


def measure_costs(bench: Workbench, texts: Texts, options: Mapping[str, Sequence[Format]]) -> Costs:
    runner, head = bench.fast_runner(options), bench.parts[-1]
    sample, clean = batches(texts.sample), Batch(texts.probes)
    probed = [[name for name in part.matrices if name in options] for part in bench.parts]
    # Each part runs the sample, its own probes and those of all parts before it.
    steps = int(np.cumsum([len(names) for names in probed]).sum()) + len(sample) * len(probed)
    probes: list[_Probe] = []
    costs: dict[str, Counter[Format]] = {name: Counter() for name in options}

    def charge(name: str, errors: Mapping[Format, float], batch: Batch) -> None:
        """At the head, add to a tensor's costs. Tied embeddings are charged at both ends."""
        pairs = zip(expected, runner.logits(batch), strict=True)
        divergences = np.concatenate([a.divergences(Predictions(logits)) for a, logits in pairs])
        divergence = max(float(divergences.mean()), 1e-9)
        costs[name].update({format: divergence * error for format, error in errors.items()})

    with progress("Measuring", steps) as advance:
        for part, names in zip(bench.parts, probed, strict=True):
            runner.load(part)
            guides = bench.observe(runner, sample, set(names), advance)
            if part is head:
                expected = [Predictions(logits) for logits in runner.logits(clean)]
            for probe in probes:
                if part is head:
                    charge(probe.tensor, probe.errors, probe.batch)
                else:
                    probe.batch = runner.run(probe.batch)
                advance(1)
            after = clean if part is head else runner.run(clean)
            for name in names:
                rounded, errors = _trial_rounding(bench, name, guides, options[name])
                with runner.replacing(name, rounded):
                    if part is head:
                        charge(name, errors, clean)
                    else:
                        probes.append(_amplified(name, errors, after, runner.run(clean)))
                advance(1)
            clean = after
    return {name: dict(each) for name, each in costs.items()}


def _trial_rounding(
    bench: Workbench, name: str, guides: Guides, formats: Sequence[Format]
) -> tuple[Tensor, dict[Format, float]]:
    """Return a tensor in Q4_0's values but Q8_0's blocks, and each format's error beside that."""
    stored, pieces, tried = bench.source.tensors[name], [], []
    for values, guide in bench.guided_rows(name, Q4_0, guides):
        rounded = bench.quantiser.quantise(values, Q4_0, replace(guide, trials=1, probes=0))
        codes = rounded.fields.codes + np.uint8(CODINGS["Q8_0"].zero - CODINGS["Q4_0"].zero)
        pieces.append(join_blocks(Q8_0, replace(rounded.fields, codes=codes)))
        rows = slice(None, None, max(1, len(values) // _TRIED_ROWS))
        tried.append((values[rows].copy(), guide, float(rounded.losses[rows].sum())))

    errors = dict.fromkeys(formats, 0.0)
    tried = tried[:: max(1, len(tried) // _TRIED_PIECES)]
    for values, guide, loss in tried:
        for format in formats:
            if format != stored.format and loss > 0:
                own = float(bench.quantiser.quantise(values, format, guide).losses.sum())
                errors[format] += own / loss / len(tried)
    blocks = np.concatenate(pieces)
    return Tensor(name, stored.shape, Q8_0, lambda first, count: blocks[first:][:count]), errors


def _amplified(name: str, errors: Mapping[Format, float], clean: Batch, changed: Batch) -> _Probe:
    changes = {
        node: values - clean.values[node]
        for node, values in changed.values.items()
        if not np.array_equal(values, clean.values[node])
    }
    sizes = [
        _relative_size(change, clean.values[node])
        for node, change in changes.items()
        if not isinstance(node, QkvStage)
    ]
    gain = _DISTURBANCE / max([*sizes, _DISTURBANCE / _MOST_GAIN])
    values = {node: clean.values[node] + gain * change for node, change in changes.items()}
    scaled = {format: error / gain**2 for format, error in errors.items()}
    return _Probe(name, scaled, Batch(clean.tokens, {**clean.values, **values}))


def _relative_size(change: Array, values: Array) -> float:
    energies = np.maximum(np.square(values).sum(axis=-1), 1e-30)
    return float(np.sqrt((np.square(change).sum(axis=-1) / energies).mean()))
