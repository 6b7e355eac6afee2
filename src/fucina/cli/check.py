"""`fucina check`: every kernel and variant against its reference, on this device."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from fucina.cli.options import (
    DeviceOption,
    JsonOption,
    RevisionOption,
    ThreadsOption,
    VariantOption,
)
from fucina.cli.output import columns, print_result
from fucina.cli.recording import RecordOption, publish, require_writable
from fucina.cli.target_options import CheckpointOption, MixtureOption, ShapeOption, TargetArgument
from fucina.errors import InputError

if TYPE_CHECKING:
    from fucina.device import Device
    from fucina.evidence.check import Result
    from fucina.evidence.workload import Job, Scope

_DETAIL_LINES = 12


def check_command(
    source: TargetArgument = None,
    revision: RevisionOption = None,
    shape: ShapeOption = None,
    quant: MixtureOption = None,
    checkpoint: CheckpointOption = None,
    job: Annotated[
        str | None,
        typer.Option(metavar="llm|splat", help="Check only one job's kernels."),
    ] = None,
    variant: VariantOption = None,
    listed: Annotated[
        bool, typer.Option("--list", help="List this device's variants, and check nothing.")
    ] = False,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Compile the CUDA kernels, without a GPU.")
    ] = False,
    record: RecordOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every kernel against its reference, on this machine.

    Given a model or a scene, it also checks them at its shapes, and a model's logits. The exit
    status is 1 if anything failed or could not run.

    \b
    Examples:
      fucina check
      fucina check smol.gguf --record check.json
    """
    from fucina.cli.targets import CheckPlan, Target, choices_for, jobs
    from fucina.device import open_device
    from fucina.evidence.compile_only import CompileOnly
    from fucina.evidence.records import Machine, Record
    from fucina.evidence.variants import share_out

    require_writable(record)
    if job is not None and job not in jobs():
        raise InputError(f"There is no job named {job!r}. Choose {', '.join(jobs())}.")
    if compile_only and device not in ("auto", "cuda"):
        raise InputError("--compile-only is for CUDA. Leave out --device.")
    target = Target(source, shape, quant, checkpoint=checkpoint, revision=revision)
    with CompileOnly() if compile_only else open_device(device, threads) as opened:
        workload = target.open(opened) if target.given else None
        wanted = [each for name, each in jobs().items() if job in (None, name)]
        if workload and job not in (None, workload.job.name):
            raise InputError(f"{source or shape} is not for the job {job}. Leave out --job.")
        if listed:
            _list_variants([workload.job] if workload else wanted, opened, as_json)
            return
        if workload:
            choices = {workload.job.name: choices_for(workload, variant)}
        else:
            stages = {each.name: each.stages(opened.backend) for each in wanted}
            choices = share_out(variant or (), stages, opened.backend)
        plan = CheckPlan(opened.backend, threads, choices, target, compile_only)
        results, machine = plan.run(workload), Machine.of(opened)

    scope: Scope = "compiled only" if compile_only else "kernel"
    if any(result.scope == "whole model" for result in results):
        scope = "whole model"
    variants = {name: each.described() for name, each in choices.items()}
    subject = workload.subject if workload else None
    made = Record("check", scope, machine, variants, subject, results)
    publish(made, record, as_json, _lines(results))
    if any(result.outcome in ("failed", "could not run") for result in results):
        raise typer.Exit(1)


def _list_variants(wanted: "list[Job]", device: "Device", as_json: bool) -> None:
    from fucina.evidence import stored

    rows = [("job", "variant", "risk", "state", "summary")]
    for job in wanted:
        choices = stored.choose(job.name, job.stages(device.backend), device)
        for stage in choices.stages:
            for each in stage.variants:
                state = "default" if each is stage.variants[0] else ""
                state = "stored" if choices.names.get(stage.name) == each.name else state
                flag = f"{stage.name}={each.name}"
                rows.append((job.name, flag, str(each.risk), state, each.summary))
    entries = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    print_result(as_json, {"variants": entries}, columns(rows))


def _lines(results: "list[Result]") -> list[str]:
    lines = []
    for result in results:
        if result.detail:
            variants = "".join(f", {stage}={name}" for stage, name in result.variants.items())
            lines.append(f"{result.outcome.capitalize()}: {result.job}: {result.case}{variants}")
            lines += [f"    {line}" for line in result.detail.splitlines()[:_DETAIL_LINES]]
    good = "compiled" if any(result.outcome == "compiled" for result in results) else "passed"
    outcomes = good, "failed", "could not run"
    rows: list[tuple[str, ...]] = [("job", "kernels", *outcomes)]
    for job in dict.fromkeys(result.job for result in results):
        own = [result for result in results if result.job == job]
        counts = Counter(str(result.outcome) for result in own)
        kernels = {kernel for result in own for kernel in result.kernels}
        rows.append((job, str(len(kernels)), *(str(counts[outcome]) for outcome in outcomes)))
    return lines + columns(rows)
