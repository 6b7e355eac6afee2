"""`fucina.compile`: from a preset or a size, and perhaps a text, to an artifact."""

import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fucina.device.cpu import CpuDevice
from fucina.errors import InputError, StorageError
from fucina.llm.artifact import Blueprint, Report, describe_blueprint, presets, record
from fucina.llm.artifact import compile as plain
from fucina.llm.artifact.imatrix import read_imatrix
from fucina.llm.artifact.plan import bits
from fucina.llm.artifact.rules import Rules, parse_rules
from fucina.llm.artifact.stream import Knowledge
from fucina.llm.formats import Format
from fucina.llm.sources import Location, SourceName, at_revision, locate
from fucina.progress import log
from fucina.sizes import parse_size
from fucina.storage import workshop

if TYPE_CHECKING:
    from fucina.llm.calibration.texts import Texts


@dataclass(frozen=True)
class Recipe:
    """The arguments of `compile_model` that decide an artifact's bytes."""

    quant: str | None = None
    size: int | str | None = None
    calibrate: SourceName | None = None
    imatrix: SourceName | None = None
    rules: Rules | None = None

    def __post_init__(self) -> None:
        if self.quant is not None and self.size is not None:
            raise InputError("Give a quantisation or a size, not both: a size chooses the formats.")
        if self.calibrate is not None and self.imatrix is not None:
            raise InputError(
                "Give a calibration text or an importance matrix, not both: the text tells more."
            )


def compile_model(
    source: SourceName,
    output: SourceName,
    quant: str | None = None,
    *,
    size: int | str | None = None,
    calibrate: SourceName | None = None,
    imatrix: SourceName | None = None,
    rules: Rules | None = None,
    threads: int | None = None,
    revision: str | None = None,
) -> Path:
    """Compile a hub id, a checkpoint's folder or a GGUF file to `output`, and return that path.

    `quant` is one of llama.cpp's presets, such as Q4_K_M. The default is Q8_0, except that a GGUF
    file which is already quantised keeps its formats. A `size`, such as `"800MB"`, measures which
    formats lose least within it. `calibrate` names a text file that guides the rounding, and
    `imatrix` one of llama.cpp's importance matrices. `rules`, such as `["attn_v=Q8_0"]`, set the
    formats of the tensors that they match. The number of `threads` does not change the result.
    `revision` is a hub model's branch, tag or commit.
    """
    path = plain.output_path(output)
    for given in (calibrate, imatrix):
        if isinstance(given, str | os.PathLike) and _same_file(path, given):
            raise InputError(f"{path} is an input of this compile. Choose another output.")
    recipe = Recipe(quant, size, calibrate, imatrix, rules)
    blueprint, texts = _plan(locate(at_revision(source, revision)), recipe, threads, path)
    if texts is None:
        plain.write_artifact(blueprint, path, threads)
        return path

    from fucina.llm.calibration.calibrate import calibrate as round_with_text
    from fucina.llm.calibration.workbench import Workbench

    _prepare(blueprint, path, 2 * blueprint.size())
    log.info("Calibrating on %s tokens.", f"{texts.calibration.size:,}")
    try:
        with workshop(path.parent) as folder:
            with CpuDevice(threads) as device:
                bench = Workbench(blueprint.source, {}, device)
                blueprint = round_with_text(bench, blueprint, texts, folder)
            plain.write_artifact(blueprint, path, threads)
    except OSError as error:
        raise StorageError(f"Could not write beside {path}: {error.strerror}.") from error
    return path


def preview_model(source: SourceName, recipe: Recipe, threads: int | None = None) -> Report:
    """Describe what `compile_model` would write. Only formats that are measured need weights."""
    return describe_blueprint(_plan(locate(source), recipe, threads, None)[0])


def _plan(
    location: Location, recipe: Recipe, threads: int | None, path: Path | None
) -> "tuple[Blueprint, Texts | None]":
    blueprint, texts = _choose_formats(location, recipe, threads, path)
    if blueprint.calibration and not blueprint.to_round:
        log.warning(
            "No tensor is quantised anew at %s, so %s guides no rounding.",
            *(blueprint.quant, recipe.calibrate or recipe.imatrix),
        )
        return replace(blueprint, calibration={}), None
    return blueprint, texts


def _choose_formats(
    location: Location, recipe: Recipe, threads: int | None, path: Path | None
) -> "tuple[Blueprint, Texts | None]":
    size = None if recipe.size is None else parse_size(recipe.size)
    quant = recipe.quant if size is None else presets.DEFAULT
    plain.require_threads(threads)
    blueprint = plain.plan_artifact(location, quant, parse_rules(recipe.rules))
    if recipe.imatrix is not None:
        blueprint = _with_imatrix(blueprint, recipe.imatrix)
    if path is not None:
        plain.check_source(location)
    if recipe.calibrate is None and size is None:
        return blueprint, None

    from fucina.llm.calibration.allocation import Budget
    from fucina.llm.calibration.calibrate import announced
    from fucina.llm.calibration.sensitivity import measure_costs
    from fucina.llm.calibration.texts import deal_text, stock_texts
    from fucina.llm.calibration.workbench import Workbench
    from fucina.llm.quality.corpus import read_text

    texts, limit = None, blueprint.size() if size is None else size
    if recipe.calibrate is not None:
        texts = deal_text(read_text(recipe.calibrate), blueprint.source)
        blueprint = announced(blueprint, texts)
    if size is None and not (quant is not None and presets.names_a_size(blueprint.quant)):
        return blueprint, texts
    budget = Budget(blueprint, limit)
    if size is None and not budget.possible:  # The preset has the smallest formats already.
        return blueprint, texts
    budget.require_possible()

    _prepare(blueprint, path, min(limit, blueprint.size()) * (1 if texts is None else 2))
    log.info("Measuring what the rounding of each of %d tensors costs.", len(budget.options))
    with CpuDevice(threads) as device:
        bench = Workbench(blueprint.source, blueprint.known.squares, device)
        formats = {name: list(sizes) for name, sizes in budget.options.items()}
        costs = measure_costs(bench, texts or stock_texts(blueprint.source), formats)
    blueprint = budget.spend(costs)
    return blueprint if size is None else replace(
        blueprint, quant=_nearest_preset(blueprint)
    ), texts


def _prepare(blueprint: Blueprint, path: Path | None, needed: int) -> None:
    if path is not None:
        plain.require_room(blueprint.source, path, needed)
    plain.fetch_weights(blueprint.source)


def _with_imatrix(blueprint: Blueprint, name: SourceName) -> Blueprint:
    if not isinstance(name, str | os.PathLike) or "\0" in os.fspath(name):
        raise InputError(f"{name!r} is not the name of a file.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    imatrix = read_imatrix(path, blueprint.source.graph.weights)
    unreached = dict.fromkeys(blueprint.choices, 0)
    for tensor, squares in imatrix.squares.items():
        # An expert that no token reached has all zeros in a GGUF file, and all ones in a .dat.
        missed = np.flatnonzero(np.ptp(squares, axis=1) == 0).tolist()
        unreached[tensor] = record.report_unreached(tensor, missed, len(squares))
    # llama-imatrix leaves out the embeddings and the head.
    layered = [tensor for tensor in blueprint.to_round if tensor.startswith("blk.")]
    if lacking := [tensor for tensor in layered if tensor not in imatrix.squares]:
        log.warning(
            "%s has no entry for %d of %d matrices, such as %s. They are rounded without it.",
            *(path, len(lacking), len(layered), lacking[0]),
        )
    counts = np.array(list(unreached.values()), np.uint32)
    keys = {"imatrix_digest": imatrix.digest, record.UNREACHED: counts}
    return replace(blueprint, known=Knowledge(imatrix.squares), calibration=keys)


def _nearest_preset(blueprint: Blueprint) -> str:
    """GGUF wants a preset's name. This is the one for the format in use nearest the mean bits."""
    counts: Counter[Format] = Counter()
    for tensor in blueprint.tensors.values():
        counts[tensor.format] += math.prod(tensor.shape)
    mean = sum(bits(format) * count for format, count in counts.items()) / counts.total()
    nearest = min(counts, key=lambda format: (abs(bits(format) - mean), -counts[format]))
    return presets.preset_of_format(nearest.name)


def _same_file(path: Path, other: SourceName) -> bool:
    try:
        return path.samefile(os.path.expanduser(other))  # noqa: PTH111
    except (OSError, ValueError):
        return False
