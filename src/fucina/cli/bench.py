"""`fucina bench`: the speed of prompts and of decoding."""

from typing import TYPE_CHECKING, Annotated

import typer

from fucina.cli.options import (
    MODEL_HELP,
    DeterministicOption,
    DeviceOption,
    GpuMemoryOption,
    JsonOption,
    KvOption,
    RevisionOption,
    ThreadsOption,
    VariantOption,
)
from fucina.cli.output import columns
from fucina.cli.recording import RecordOption, publish, require_writable
from fucina.cli.target_options import MixtureOption, ShapeOption
from fucina.errors import InputError

if TYPE_CHECKING:
    from fucina.llm.bench.measure import KernelTime
    from fucina.llm.bench.report import Report


def bench_command(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help=MODEL_HELP),
    ] = None,
    shape: ShapeOption = None,
    quant: MixtureOption = None,
    prompt: Annotated[
        int, typer.Option(min=0, metavar="N", help="Tokens in the prompt test.")
    ] = 512,
    decode: Annotated[
        int, typer.Option(min=0, metavar="N", help="Tokens in the decoding test.")
    ] = 128,
    depth: Annotated[
        int, typer.Option(min=0, metavar="N", help="Tokens that precede the decoding.")
    ] = 0,
    batch: Annotated[
        int, typer.Option(min=1, max=128, metavar="N", help="Sequences decoded together.")
    ] = 1,
    repeats: Annotated[
        int, typer.Option(min=1, metavar="N", help="Runs to take the median of.")
    ] = 3,
    profile: Annotated[
        bool, typer.Option("--profile", help="Show the time of each kernel in the last step.")
    ] = False,
    revision: RevisionOption = None,
    kv: KvOption = "f16",
    deterministic: DeterministicOption = False,
    variant: VariantOption = None,
    record: RecordOption = None,
    device: DeviceOption = "auto",
    gpu_memory: GpuMemoryOption = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the speed of prompts and of decoding.

    Decoding includes sampling, at temperature 0.8, top-k 40 and top-p 0.95.

    \b
    Examples:
      fucina bench HuggingFaceTB/SmolLM2-135M-Instruct
      fucina bench --shape 1.7b --quant Q4_K_M --prompt 64 --decode 16
    """
    if (model is None) == (shape is None):
        raise InputError("Give either a model or --shape, as in `fucina bench --shape 1.7b`.")
    from fucina.device import open_device
    from fucina.llm.bench.measure import Workload
    from fucina.llm.bench.report import bench_model, bench_shape
    from fucina.llm.runtime.split import offload_for
    from fucina.llm.sources import at_revision

    if revision is not None and model is None:
        raise InputError("A shape has no revision. Leave out --revision.")
    name = str(shape if model is None else at_revision(model, revision))
    offload = offload_for(device, gpu_memory, threads)
    work = Workload(prompt, decode, depth, batch, repeats, kv, deterministic, offload)
    require_writable(record)
    with open_device(device, threads, variant or ()) as opened:
        bench = bench_model if shape is None else bench_shape
        made = bench(name, quant, opened, work)
    publish(made, record, as_json, _lines(made.results, profile))


def _lines(report: "Report", profile: bool) -> list[str]:
    work = report.workload
    lines = ["Deterministic"] if work.deterministic else []
    lines += [f"Split: {report.split}"] if report.split else []
    for name, speed in report.speeds.items():
        tokens = f"{speed.tokens_per_second:,.1f} tokens/s"
        if name == "prompt":
            lines.append(f"Prompt of {work.prompt:,}: {tokens}")
        else:
            rate = speed.tokens_per_second / work.batch * report.bytes_per_step / 1e9
            line = (
                f"Decoding {work.decode:,} at depth {work.depth:,}, batch {work.batch}: {tokens}, "
                f"{rate:,.1f} GB/s"
            )
            if report.device_bytes_per_second:
                limit = report.device_bytes_per_second / 1e9
                line += f", {rate / limit:.0%} of the measured {limit:,.1f} GB/s"
            lines.append(line)
        lines += _profile(speed.kernels) if profile else []
    return lines


def _profile(kernels: "list[KernelTime]") -> list[str]:
    total = sum(each.seconds for each in kernels)
    return columns(
        [
            ("", k.kernel, f"{k.calls}×", f"{k.seconds * 1e3:.3f} ms", f"{k.seconds / total:.1%}")
            for k in kernels
        ]
    )
