"""Rounds a model under the guidance of a text, and measures the result on text held out."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fucina.device.buffer import Array
from fucina.llm.artifact import Blueprint, record
from fucina.llm.calibration.runner import Runner, batches
from fucina.llm.calibration.texts import Texts
from fucina.llm.calibration.workbench import Guides, Workbench
from fucina.llm.families import Tensor
from fucina.llm.formats import Q6_K, Format
from fucina.llm.quality.corpus import first_scored
from fucina.llm.quality.scores import Figure, Tally, flattened
from fucina.progress import log, progress

_FIGURES = ("perplexity", "reference_perplexity", "mean_kl", "p99_kl", "top1_agreement")


def announced(blueprint: Blueprint, texts: Texts) -> Blueprint:
    """Add the keys of a calibration, with zeros for what is yet to be found, to know the size."""
    keys: dict[str, Any] = {
        "text_digest": texts.digest,
        "tokens": texts.calibration.size,
        record.UNREACHED: np.zeros(len(blueprint.choices), np.uint32),
    }
    if texts.held_out.size:
        keys |= _held_out_keys(0, dict.fromkeys(_FIGURES, Figure(0.0, 0.0)))
    return replace(blueprint, calibration={**blueprint.calibration, **keys})


def calibrate(bench: Workbench, blueprint: Blueprint, texts: Texts, folder: Path) -> Blueprint:
    """Return a blueprint whose quantised tensors are rounded, into files in `folder`."""
    formats = {name: choice.format for name, choice in blueprint.choices.items()}
    wanted = set(blueprint.to_round)
    last_use = {name: part for part in bench.parts for name in part.matrices}
    runner = bench.fast_runner(wanted, Q6_K)  # AVX2 multiplies it a quarter faster than Q8_0.
    pending = batches(texts.calibration)
    rounded: dict[str, Tensor] = {}
    unreached = dict.fromkeys(formats, 0)
    with progress("Calibrating", len(bench.parts) * len(pending)) as advance:
        for part in bench.parts:
            names = [name for name in part.matrices if name in wanted and last_use[name] is part]
            runner.load(part)
            guides = bench.observe(runner, pending, set(names), advance)
            for name in names:
                path = folder / f"{len(rounded)}.rows"
                rounded[name] = _round_to_file(bench, name, formats[name], guides, path)
                missed = [i for i, guide in enumerate(guides.get(name, ())) if guide is None]
                unreached[name] = record.report_unreached(name, missed, len(guides.get(name, ())))
            del guides  # Or the next part's moments would need room beside these.

    keys: dict[str, Any] = {record.UNREACHED: np.array(list(unreached.values()), np.uint32)}
    if texts.held_out.size:
        final = {name: bench.tensor_as(name, format) for name, format in formats.items()} | rounded
        tally = _compare(bench, bench.runner(final), bench.runner({}), texts.held_out)
        keys |= _held_out_keys(tally.tokens, tally.figures())
    else:
        log.warning("The text is too short to hold any out, so the result is not measured.")
    known = replace(blueprint.known, rounded=rounded)
    return replace(blueprint, known=known, calibration={**blueprint.calibration, **keys})


def _round_to_file(
    bench: Workbench, name: str, format: Format, guides: Guides, path: Path
) -> Tensor:
    with path.open("wb") as file:
        for values, guide in bench.guided_rows(name, format, guides):
            file.write(bench.quantiser.quantise(values, format, guide).rows().data)
    shape = bench.source.tensors[name].shape
    return Tensor(name, shape, format, partial(_read_rows, path, format.row_bytes(shape[-1])))


def _read_rows(path: Path, row_bytes: int, first: int, count: int) -> Array:
    rows = np.fromfile(path, np.uint8, count * row_bytes, offset=first * row_bytes)
    return rows.reshape(count, row_bytes)


def _compare(bench: Workbench, model: Runner, reference: Runner, texts: Array) -> Tally:
    """Take the texts through both runners, a part at a time, and score them at the head."""
    runners, tally = (model, reference), Tally()
    pairs = [(batch, batch) for batch in batches(texts)]
    scored = slice(first_scored(texts.shape[1]), texts.shape[1] - 1)
    with progress("Scoring", len(bench.parts)) as advance:
        for part in bench.parts:
            for runner in runners:
                runner.load(part)
            if part is not bench.parts[-1]:
                pairs = [(model.run(ours), reference.run(theirs)) for ours, theirs in pairs]
            advance(1)
    for ours, theirs in pairs:
        following = ours.tokens[:, scored.start + 1 :].ravel()
        both = model.logits(ours, scored), reference.logits(theirs, scored)
        for logits, expected in zip(*both, strict=True):
            tally.add(following[: len(logits)], logits, expected)
            following = following[len(logits) :]
    return tally


def _held_out_keys(tokens: int, figures: Mapping[str, Figure]) -> dict[str, Any]:
    numbers = {name: np.float64(value) for name, value in flattened(figures).items()}
    return {"held_out_tokens": tokens, **numbers}
