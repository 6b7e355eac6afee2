"""The arguments and options that several commands share."""

from typing import Annotated

import typer

MODEL_HELP = "A hub id (owner/name[:Q4_K_M]), a checkpoint folder or a .gguf file."

ModelArgument = Annotated[str, typer.Argument(help=MODEL_HELP, show_default=False)]
RevisionOption = Annotated[
    str | None, typer.Option(help="A hub model's branch, tag or commit.", show_default="main")
]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda, webgpu or metal.")]
ThreadsOption = Annotated[
    int | None, typer.Option(help="CPU threads.", show_default="the usable cores")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
QuantOption = Annotated[
    str | None,
    typer.Option(
        help="One of llama.cpp's presets to compile a checkpoint to, such as F16 or Q4_K_M.",
        show_default="Q8_0",
    ),
]
KvOption = Annotated[str, typer.Option(help="The type of keys and values: f16, f32 or q8_0.")]
VariantOption = Annotated[
    list[str] | None,
    typer.Option(
        "--variant",
        metavar="STAGE=NAME|FILE",
        help="A stage's variant, or your edit of its kernel. `fucina check --list` names them.",
    ),
]
GpuMemoryOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The most GPU memory to use, such as 8G. What does not fit runs on the CPU.",
        show_default=False,
    ),
]
DeterministicOption = Annotated[
    bool,
    typer.Option(
        "--deterministic", help="On a GPU, give the same logits for any batch and chunking."
    ),
]
