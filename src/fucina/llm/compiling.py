"""`fucina.compile`: from a preset or a size, and perhaps a text, to an artifact."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fucina.device.cpu import CpuDevice
from fucina.errors import InputError, StorageError
from fucina.llm.artifact import Blueprint, Report, describe_blueprint, presets, record
from fucina.llm.artifact.compile import (
    check_source,
    output_path,
    plan_artifact,
    require_room,
    require_threads,
    write_artifact,
)
from fucina.llm.artifact.imatrix import with_imatrix
from fucina.llm.artifact.rules import Rules, parse_rules
from fucina.llm.sources import (
    Gguf,
    Location,
    SourceName,
    at_revision,
    file_path,
    gguf_header,
    locate,
    registry,
)
from fucina.progress import log
from fucina.sizes import parse_size
from fucina.storage import workshop

# Calibration brings the runtime with it, so it is imported only where a recipe needs it.
if TYPE_CHECKING:
    from fucina.llm.calibration.allocation import Budget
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


@dataclass(frozen=True)
class _Job:
    """A recipe for one source, checked as far as it can be without reading any weights."""

    location: Location
    recipe: Recipe
    blueprint: Blueprint
    texts: "Texts | None" = None
    """What guides the rounding."""
    budget: "Budget | None" = None
    """What formats that are measured must fit in. Until then, the blueprint has a preset's."""

    def disk_bytes(self) -> int:
        """The size to expect, or twice that where calibrated tensors wait beside the output."""
        size = self.blueprint.size()
        if self.budget is not None:
            size = min(size, self.budget.size)
        return 2 * size if self.texts and self.blueprint.to_round else size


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
    path, recipe = output_path(output), Recipe(quant, size, calibrate, imatrix, rules)
    for given in (calibrate, imatrix):
        if given is not None and _same_file(path, file_path(given)):
            raise InputError(f"{path} is an input of this compile. Choose another output.")
    require_threads(threads)
    job = _plan(at_revision(source, revision), recipe)
    require_room(job.blueprint.source, path, job.disk_bytes())
    check_source(job.location)
    blueprint = _settle(job, threads)
    if job.texts and blueprint.to_round:
        _write_calibrated(blueprint, job.texts, path, threads)
    else:
        write_artifact(blueprint, path, threads)
    return path


def preview_model(source: SourceName, recipe: Recipe, threads: int | None = None) -> Report:
    """Describe what `compile_model` would write. Only formats that are measured need weights."""
    require_threads(threads)
    return describe_blueprint(_settle(_plan(source, recipe), threads))


def _plan(source: SourceName, recipe: Recipe) -> _Job:
    location = locate(source)
    size = None if recipe.size is None else parse_size(recipe.size)
    quant = registry.quant_for(source, recipe.quant) if size is None else presets.DEFAULT
    blueprint = preset = plan_artifact(location, quant, parse_rules(recipe.rules))
    if recipe.imatrix is not None:
        blueprint = with_imatrix(blueprint, file_path(recipe.imatrix))
    if recipe.calibrate is None and size is None:
        return _Job(location, recipe, blueprint)

    from fucina.llm.calibration.allocation import Budget
    from fucina.llm.calibration.calibrate import announced
    from fucina.llm.calibration.texts import deal_text
    from fucina.llm.quality.corpus import read_text

    texts, budget = None, None
    if recipe.calibrate is not None:
        texts = deal_text(read_text(recipe.calibrate), blueprint.source)
        blueprint = announced(blueprint, texts)
    if size is not None:
        budget = Budget(blueprint, size)
        budget.require_possible()
    elif quant is not None and presets.names_a_size(preset.quant):
        budget = Budget(blueprint, preset.size())
        if not budget.possible:  # The preset has the smallest formats already.
            budget = None
    return _Job(location, recipe, blueprint, texts, budget)


def _settle(job: _Job, threads: int | None) -> Blueprint:
    """Return the blueprint with its final formats, and only the calibration that is true of it."""
    blueprint, recipe = job.blueprint, job.recipe
    if job.budget is not None:
        blueprint = _measure(job, job.budget, threads)
    if recipe.size is not None:
        blueprint = replace(blueprint, quant=presets.nearest_preset(blueprint.tensors.values()))
    if blueprint.to_round:
        return blueprint
    if blueprint.calibration:
        log.warning(
            "No tensor is quantised anew at %s, so %s guides no rounding.",
            *(blueprint.quant, recipe.calibrate or recipe.imatrix),
        )
        blueprint = replace(blueprint, calibration={})
    if isinstance(job.location, Gguf) and job.budget is None:  # A budget has no bytes for more.
        return _with_earlier_calibration(blueprint, job.location)
    return blueprint


def _measure(job: _Job, budget: "Budget", threads: int | None) -> Blueprint:
    from fucina.llm.calibration.sensitivity import measure_costs
    from fucina.llm.calibration.texts import stock_texts
    from fucina.llm.calibration.workbench import Workbench

    source = job.blueprint.source
    source.fetch()
    log.info("Measuring what the rounding of each of %d tensors costs.", len(budget.options))
    formats = {name: list(sizes) for name, sizes in budget.options.items()}
    with CpuDevice(threads) as device:
        bench = Workbench(source, job.blueprint.known.squares, device)
        return budget.spend(measure_costs(bench, job.texts or stock_texts(source), formats))


def _with_earlier_calibration(blueprint: Blueprint, location: Gguf) -> Blueprint:
    """An artifact whose tensors are all copied as they are keeps what it says of their rounding."""
    earlier = record.own_record(gguf_header(location))
    if earlier is None or not earlier.calibration:
        return blueprint
    before = [(name, entry.format) for name, entry in earlier.tensors.items()]
    after = [(name, choice.format.name) for name, choice in blueprint.choices.items()]
    return replace(blueprint, calibration=earlier.calibration) if before == after else blueprint


def _write_calibrated(
    blueprint: Blueprint, texts: "Texts", path: Path, threads: int | None
) -> None:
    from fucina.llm.calibration.calibrate import calibrate
    from fucina.llm.calibration.workbench import Workbench

    require_room(blueprint.source, path, 2 * blueprint.size())
    blueprint.source.fetch()
    log.info("Calibrating on %s tokens.", f"{texts.calibration.size:,}")
    try:
        with workshop(path.parent) as folder:
            with CpuDevice(threads) as device:
                bench = Workbench(blueprint.source, {}, device)
                blueprint = calibrate(bench, blueprint, texts, folder)
            write_artifact(blueprint, path, threads)
    except OSError as error:
        raise StorageError(f"Could not write beside {path}: {error.strerror}.") from error


def _same_file(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except (OSError, ValueError):
        return False
