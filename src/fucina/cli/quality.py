"""The command that measures a model's quality."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

import typer

from fucina.cli.options import (
    DeviceOption,
    JsonOption,
    KvOption,
    ModelArgument,
    QuantOption,
    RevisionOption,
    ThreadsOption,
)
from fucina.cli.output import columns, print_json, print_lines

_JSON_VERSION = 1
_FIGURES = {
    "perplexity": ("Perplexity", "{:.4f} ± {:.4f}"),
    "reference_perplexity": ("The reference's perplexity", "{:.4f} ± {:.4f}"),
    "mean_kl": ("Mean KL divergence", "{:z.6f} ± {:.6f}"),
    "p99_kl": ("99th percentile of KL divergence", "{:z.6f} ± {:.6f}"),
    "top1_agreement": ("Top-1 agreement", "{:.2%} ± {:.2%}"),
}


def eval_command(
    model: ModelArgument,
    text: Annotated[str, typer.Option(metavar="FILE", help="The text to predict.")],
    reference: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The model to compare with, such as the unquantised."),
    ] = None,
    chunks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Score only the first chunks.", show_default="all"),
    ] = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", help="The tokens in a chunk.", show_default="512")
    ] = None,
    revision: RevisionOption = None,
    quant: QuantOption = None,
    kv: KvOption = "f16",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure perplexity, and the KL divergence from a reference.

    The text is scored as llama.cpp scores it: in chunks, and the second half of each.

    \b
    Example:
      fucina eval smol.gguf --text book.txt --chunks 4 \\
        --reference HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from fucina.device import open_device
    from fucina.llm.quality.evaluate import Protocol, evaluate
    from fucina.llm.quality.scores import flattened
    from fucina.llm.sources import at_revision

    model = str(at_revision(model, revision))
    protocol = Protocol(context, chunks, quant, kv)
    with open_device(device, threads) as opened:
        result = evaluate(model, text, opened, protocol, reference)
    figures = flattened(result.figures)
    if as_json:
        scope = {name: value for name, value in asdict(result).items() if name != "figures"}
        names = {"version": _JSON_VERSION, "model": model, "reference": reference, "text": text}
        print_json(names | scope | figures)
        return
    scope_line = f"{result.tokens:,} tokens scored, in {result.chunks:,} × {result.context:,}"
    print_lines([*figure_lines(figures), f"{scope_line}; ± is one standard error."])


def figure_lines(figures: Mapping[str, object]) -> list[str]:
    """Return a table of the figures that are there, each with its error."""
    rows = []
    for name, (label, form) in _FIGURES.items():
        pair = figures.get(name), figures.get(f"{name}_error")
        if all(isinstance(number, float) for number in pair):
            rows.append((label, form.format(*pair)))
    return columns(rows)
