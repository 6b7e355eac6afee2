"""`fucina profile`, `ab` and `audit`: where the time goes, and which variants would save some."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fucina.cli.options import (
    DeviceOption,
    JsonOption,
    RevisionOption,
    ThreadsOption,
    VariantOption,
    expand_home,
)
from fucina.cli.output import columns
from fucina.cli.recording import RecordOption, publish, require_writable, save
from fucina.cli.target_options import (
    BatchOption,
    CheckpointOption,
    DecodeOption,
    DepthOption,
    MixtureOption,
    PromptOption,
    ResolutionOption,
    ShapeOption,
    TargetArgument,
)
from fucina.errors import InputError
from fucina.progress import log

if TYPE_CHECKING:
    from fucina.cli.targets import Target
    from fucina.evidence.gates import Gate
    from fucina.evidence.tables import Section
    from fucina.evidence.variants import Choices
    from fucina.evidence.workload import Workload


def _positive(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise typer.BadParameter("It must be a number of seconds over 0.")
    return seconds


SecondsOption = Annotated[
    float, typer.Option(metavar="X", help="How long to measure.", callback=_positive)
]


def profile_command(
    source: TargetArgument = None,
    variant: VariantOption = None,
    seconds: SecondsOption = 5,
    trace: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", callback=expand_home, help="Write a trace for ui.perfetto.dev."
        ),
    ] = None,
    revision: RevisionOption = None,
    shape: ShapeOption = None,
    quant: MixtureOption = None,
    prompt: PromptOption = None,
    decode: DecodeOption = None,
    depth: DepthOption = None,
    batch: BatchOption = None,
    checkpoint: CheckpointOption = None,
    max_resolution: ResolutionOption = None,
    record: RecordOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show where a run's time goes, and what bounds each kernel.

    \b
    Example:
      fucina profile HuggingFaceTB/SmolLM2-135M-Instruct --trace trace.json
    """
    from fucina.cli.targets import Target, choices_for
    from fucina.device import open_device
    from fucina.evidence import contention, tables
    from fucina.evidence.limits import measure_limits
    from fucina.evidence.profile import perfetto_trace, profile
    from fucina.evidence.records import record_of

    require_writable(record, trace)
    target = Target(
        source, shape, quant, prompt, decode, depth, batch, checkpoint, max_resolution, revision
    )
    with open_device(device, threads) as opened:
        workload = target.open(opened)
        choices = choices_for(workload, variant)
        with contention.watch(opened) as others:
            result, spans = profile(workload, choices, measure_limits(opened), seconds)
        made = record_of("profile", workload, choices, result, others)
    publish(made, record, as_json, _lines(tables.of_profile(result)))
    if trace:
        save(trace, perfetto_trace(spans, made.machine.hardware))


def ab_command(
    source: TargetArgument = None,
    variant: VariantOption = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="STAGE=NAME|FILE", help="A variant for A, and so for B as well."),
    ] = None,
    seconds: SecondsOption = 20,
    revision: RevisionOption = None,
    shape: ShapeOption = None,
    quant: MixtureOption = None,
    prompt: PromptOption = None,
    decode: DecodeOption = None,
    depth: DepthOption = None,
    batch: BatchOption = None,
    checkpoint: CheckpointOption = None,
    max_resolution: ResolutionOption = None,
    record: RecordOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare a variant's time and quality with the default's.

    B has each --variant, and A has not. With no --variant, A meets itself, which shows this
    machine's noise.

    \b
    Examples:
      fucina ab HuggingFaceTB/SmolLM2-135M-Instruct --variant kv=q8_0
      fucina ab fucina-demo/demo-scene --from fucina-demo \\
        --variant adam=per-tensor
    """
    from fucina.cli.targets import Target, choices_for
    from fucina.device import open_device
    from fucina.evidence import contention, tables
    from fucina.evidence.ab import compare
    from fucina.evidence.records import record_of

    require_writable(record)
    target = Target(
        source, shape, quant, prompt, decode, depth, batch, checkpoint, max_resolution, revision
    )
    with open_device(device, threads) as opened:
        workload = target.open(opened)
        a = choices_for(workload, baseline)
        b = a.with_flags(variant or (), opened.backend)
        checks = [_check_edits(workload, b, target, threads)] if b.edits else []
        with contention.watch(opened) as others:
            result = compare(workload, a, b, seconds, checks)
        made = record_of("ab", workload, a, result, others)
    publish(made, record, as_json, _lines(tables.of_comparison(result)))


def audit_command(
    source: TargetArgument = None,
    variant: VariantOption = None,
    budget: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="The time for the whole audit.", callback=_positive),
    ] = 120,
    from_slowest: Annotated[
        bool, typer.Option("--from-slowest", help="Start from each stage's plainest variant.")
    ] = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=expand_home, help="Write an HTML page with charts."),
    ] = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Store the accepted variants for this device.")
    ] = False,
    reset: Annotated[
        bool, typer.Option("--reset", help="Drop this device's stored variants first.")
    ] = False,
    revision: RevisionOption = None,
    shape: ShapeOption = None,
    quant: MixtureOption = None,
    prompt: PromptOption = None,
    decode: DecodeOption = None,
    depth: DepthOption = None,
    batch: BatchOption = None,
    checkpoint: CheckpointOption = None,
    max_resolution: ResolutionOption = None,
    record: RecordOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the variants that are fastest on this machine.

    Starting from --variant, it predicts and measures what each unused variant would gain.

    \b
    Example:
      fucina audit HuggingFaceTB/SmolLM2-135M-Instruct --report audit.html
    """
    began = time.perf_counter()
    from fucina.cli.targets import Target, choices_for
    from fucina.device import open_device
    from fucina.evidence import contention, stored, tables
    from fucina.evidence.audit import audit
    from fucina.evidence.limits import measure_limits
    from fucina.evidence.records import record_of
    from fucina.evidence.report import render_report

    require_writable(record, report)
    target = Target(
        source, shape, quant, prompt, decode, depth, batch, checkpoint, max_resolution, revision
    )
    if reset and not target.given and (apply or report or record or variant):
        raise InputError("Give a model or a scene to audit, or --reset alone.")
    with open_device(device, threads) as opened:
        workload = None if reset and not target.given else target.open(opened)
        if reset:
            dropped = "Dropped the" if stored.reset(opened) else "There are no"
            log.info("%s stored variants for %s.", dropped, opened.hardware)
        if workload is None:
            return
        start = choices_for(workload, ())
        if from_slowest:
            start = start.plainest()
        start = start.with_flags(variant or (), opened.backend)
        _ = workload.subject  # Its digests are within the budget too.
        with contention.watch(opened) as others:
            limits = measure_limits(opened)
            result = audit(workload, start, limits, budget, time.perf_counter() - began)
        made = record_of("audit", workload, start, result, others)
        publish(made, record, as_json, _lines(tables.of_audit(result)))
        if report:
            save(report, render_report(made))
        if apply:
            if others.contended:
                log.warning("Nothing is stored from a contended audit. Run it on a quiet machine.")
            kept = stored.store(workload.job, opened, {} if others.contended else result.accepted)
            names = ", ".join(f"{stage}={name}" for stage, name in kept.items())
            log.info("Later runs on %s use %s.", opened.hardware, names or "the default variants")


def _check_edits(
    workload: "Workload", b: "Choices", target: "Target", threads: int | None
) -> "Gate":
    """An edited kernel is timed only after it has passed, since a wrong one could crash."""
    from fucina.cli.targets import CheckPlan
    from fucina.evidence.check import gate_of_edits

    choices = {workload.job.name: b}
    plan = CheckPlan(workload.device.backend, threads, choices, target, kernels_only=True)
    return gate_of_edits(plan.run(workload), b.edits)


def _lines(sections: "list[Section]") -> list[str]:
    lines = []
    for section in sections:
        title = [section.title] if section.title else []
        lines += ["", *title, *columns(section.rows), *section.notes]
    return lines
