"""The commands that make, describe and check artifacts."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from fucina.cli.options import (
    MODEL_HELP,
    JsonOption,
    ModelArgument,
    QuantOption,
    RevisionOption,
    ThreadsOption,
)
from fucina.cli.output import columns, print_result
from fucina.cli.quality import figure_lines
from fucina.cli.starting import collecting_rarely
from fucina.errors import InputError
from fucina.sizes import format_bytes

if TYPE_CHECKING:
    from fucina.llm.artifact import Report

_VALUE_WIDTH = 60


@collecting_rarely()
def compile_command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=MODEL_HELP)],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="The GGUF file to write.")
    ] = None,
    quant: QuantOption = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="BYTES", help="In place of --quant: the best formats that fit, as in 800MB."
        ),
    ] = None,
    calibrate: Annotated[
        str | None, typer.Option(metavar="FILE", help="A text that guides the rounding.")
    ] = None,
    imatrix: Annotated[
        str | None, typer.Option(metavar="FILE", help="An importance matrix from llama.cpp.")
    ] = None,
    rules: Annotated[
        list[str] | None,
        typer.Option(
            "--rule",
            metavar="PATTERN=TYPE",
            help="The format of matching tensors, as in 'blk.0.*=Q8_0'. May be repeated; the "
            "first to match holds.",
        ),
    ] = None,
    revision: RevisionOption = None,
    device: Annotated[
        str,
        typer.Option(metavar="auto|cpu", help="Compiling runs on the CPU."),
    ] = "auto",
    threads: ThreadsOption = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Show each tensor's format, size and reason; write nothing."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Compile a model into one GGUF file, which llama.cpp runs too.

    \b
    Example:
      fucina compile HuggingFaceTB/SmolLM2-135M-Instruct \\
        -o smol.gguf --quant Q4_K_M
    """
    if output is None and not dry_run:
        raise InputError("Name the file to write, as in `-o model.gguf`, or add --dry-run.")
    if device not in ("auto", "cpu"):
        raise InputError(f"Compiling runs on the CPU, not on {device!r}. The file runs anywhere.")
    from fucina.llm.artifact import inspect_model
    from fucina.llm.compiling import Recipe, compile_model, preview_model
    from fucina.llm.sources import at_revision

    source = str(at_revision(source, revision))
    recipe = Recipe(quant, size, calibrate, imatrix, rules)
    if dry_run or output is None:
        report = preview_model(source, recipe, threads)
        lines = _tensor_lines(report)
    else:
        report = inspect_model(compile_model(source, output, **vars(recipe), threads=threads))
        lines = _calibration_lines(report)
    print_result(as_json, asdict(report), [*lines, _summary(report)])


def inspect_command(
    model: ModelArgument, revision: RevisionOption = None, as_json: JsonOption = False
) -> None:
    """Show a model's settings and tensors.

    Its weights are neither read nor downloaded.

    \b
    Example:
      fucina inspect HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from fucina.llm.artifact import inspect_model
    from fucina.llm.sources import at_revision

    report = inspect_model(at_revision(model, revision))
    rows = [(key, _shortened(repr(value))) for key, value in report.metadata.items()]
    rows += [(f"SHA-256 of {name}", digest) for name, digest in report.source_digests.items()]
    problem = [f"fucina cannot run it. {report.problem}"] if report.problem else []
    ending = [*_calibration_lines(report), _summary(report), *problem]
    print_result(as_json, asdict(report), [*_tensor_lines(report), *columns(rows), "", *ending])


def verify_command(
    artifact: Annotated[
        str,
        typer.Argument(metavar="ARTIFACT", help="A .gguf file, here or on the hub."),
    ],
    revision: RevisionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a GGUF file's structure and its tensors' digests.

    \b
    Example:
      fucina verify smol.gguf
    """
    from fucina.llm.artifact import verify_artifact
    from fucina.llm.runtime.deployment import discard_damaged_deployments
    from fucina.llm.sources import at_revision

    result = verify_artifact(at_revision(artifact, revision))
    discard_damaged_deployments(result.path)
    print_result(as_json, asdict(result), [f"{result.path}: {result.summary}"])


def _summary(report: "Report") -> str:
    return (
        f"{report.source}: {report.architecture}, {report.parameters:,} parameters, "
        f"{report.quant}, {format_bytes(report.bytes)} ({report.bytes:,} bytes)"
    )


def _calibration_lines(report: "Report") -> list[str]:
    found = report.calibration
    if not found:
        return []
    lines = ["Rounded with an importance matrix."]
    if "tokens" in found:
        lines = [f"Calibrated on {found['tokens']} tokens."]
    if "held_out_tokens" in found:
        lines[0] += f" Beside its source, on {found['held_out_tokens']} tokens that were held out:"
    lines += figure_lines(found)
    unreached = found.get("unreached_experts")
    if unreached and isinstance(unreached, dict):
        lines.append("Experts that no token reached, rounded without calibration:")
        lines += columns([(f"  {name}", str(count)) for name, count in unreached.items()])
    return [*lines, ""]


def _tensor_lines(report: "Report") -> list[str]:
    rows = [
        (t.name, "x".join(map(str, t.shape)), t.format, format_bytes(t.bytes), t.reason or "")
        for t in report.tensors
    ]
    return [*columns(rows), ""] if rows else []


def _shortened(text: str) -> str:
    return text if len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 3]}..."
