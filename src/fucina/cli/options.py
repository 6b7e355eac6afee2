"""The arguments and options that several commands share.

A metavar also tells `completion/offers.py` what to offer for a value.
"""

from pathlib import Path
from typing import Annotated

import typer

from fucina.storage import expanded

MODEL_HELP = "A hub id (owner/name[:Q4_K_M]), a checkpoint folder, a .gguf file or a short name."

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
RevisionOption = Annotated[
    str | None,
    typer.Option(metavar="REF", help="A hub model's branch, tag or commit.", show_default="main"),
]
DeviceOption = Annotated[
    str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda, webgpu or metal.")
]
ThreadsOption = Annotated[
    int | None, typer.Option(metavar="N", help="CPU threads.", show_default="the usable cores")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
QuantOption = Annotated[
    str | None,
    typer.Option(
        metavar="PRESET",
        help="What a checkpoint is compiled to, by llama.cpp's name, such as F16 or Q4_K_M.",
        show_default="Q8_0",
    ),
]
KvOption = Annotated[str, typer.Option(metavar="f16|f32|q8_0", help="The type of the KV cache.")]
VariantOption = Annotated[
    list[str] | None,
    typer.Option(
        "--variant",
        metavar="STAGE=NAME|FILE",
        help="A stage's variant, or your edit of its kernel. `fucina check --list` names them. "
        "May be repeated.",
    ),
]
GpuMemoryOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The most GPU memory to use, such as 8G. What does not fit runs on the CPU.",
    ),
]
DeterministicOption = Annotated[
    bool,
    typer.Option(
        "--deterministic", help="On a GPU, give the same logits for any batch and chunking."
    ),
]


def expand_home(path: Path | None) -> Path | None:
    """The callback of each path option, since shells leave the `~` in `--output=~/x` as it is."""
    return None if path is None else expanded(path)


def new_group() -> typer.Typer:
    """Return a group of commands whose help loads neither rich nor pydantic, and so is quick."""
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        # typer has pydantic validate a group's --help when it is absent, unless it has a default.
        context_settings={"help_option_names": ["-h", "--help"], "default_map": {"help": False}},
    )
