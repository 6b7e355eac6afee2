"""`fucina run`: one prompt, one streamed reply."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from fucina.cli import replies
from fucina.cli.options import (
    DeterministicOption,
    DeviceOption,
    GpuMemoryOption,
    JsonOption,
    KvOption,
    ModelArgument,
    QuantOption,
    RevisionOption,
    ThreadsOption,
    VariantOption,
)
from fucina.cli.output import print_json, print_piece
from fucina.cli.starting import collecting_rarely
from fucina.errors import InputError
from fucina.progress import log

if TYPE_CHECKING:
    from fucina.llm.runtime.generation import Generation
    from fucina.llm.runtime.model import Model
    from fucina.llm.runtime.prompts import Prompt

MAX_PROMPT_BYTES = 32 * 2**20


@collecting_rarely()
def run_command(
    model: ModelArgument,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The text, or - to read it from standard input.")
    ],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")
    ] = False,
    system: replies.SystemOption = None,
    max_tokens: replies.MaxTokensOption = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="End the reply before this text. May be repeated."),
    ] = None,
    temperature: replies.TemperatureOption = None,
    top_k: replies.TopKOption = None,
    top_p: replies.TopPOption = None,
    min_p: replies.MinPOption = None,
    repetition_penalty: replies.RepetitionPenaltyOption = None,
    presence_penalty: replies.PresencePenaltyOption = None,
    frequency_penalty: replies.FrequencyPenaltyOption = None,
    seed: replies.SeedOption = None,
    revision: RevisionOption = None,
    quant: QuantOption = None,
    kv: KvOption = "f16",
    context: replies.ContextOption = None,
    draft: replies.DraftOption = None,
    lookup: replies.LookupOption = False,
    deterministic: DeterministicOption = False,
    variant: VariantOption = None,
    device: DeviceOption = "auto",
    gpu_memory: GpuMemoryOption = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer one prompt.

    Sampling options default to the model's own, or else to greedy.

    \b
    Examples:
      fucina run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
      fucina run smol.gguf "Once upon a time" --raw --max-tokens 50
    """
    from fucina.llm.runtime.loading import LoadSettings, open_runtime
    from fucina.llm.runtime.model import Model
    from fucina.llm.sources import at_revision

    text = _read_standard_input() if prompt == "-" else prompt
    settings = LoadSettings(
        device,
        quant=quant,
        kv=kv,
        threads=threads,
        context=context,
        deterministic=deterministic,
        gpu_memory=gpu_memory,
        draft=draft,
        lookup=lookup,
        variants=tuple(variant or ()),
    )
    with Model(open_runtime(at_revision(model, revision), settings)) as loaded:
        stream = loaded.stream(
            _frame(loaded, text, system, raw),
            max_tokens=max_tokens,
            stop=stop,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            seed=seed,
        )
        for piece in stream:
            if not as_json:
                print_piece(piece)
    assert stream.result is not None
    if as_json:
        print_json(asdict(stream.result))
    else:
        print_piece("\n")
    _report(stream.result, loaded.context)


def _read_standard_input() -> str:
    content = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(content) > MAX_PROMPT_BYTES:
        raise InputError(f"The prompt is longer than the limit of {MAX_PROMPT_BYTES:,} bytes.")
    try:
        # JSON's rule for byte-order marks covers UTF-8, and the UTF-16 that PowerShell writes.
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"The prompt is not Unicode text (see byte {error.start:,}). Save it as UTF-8."
        ) from None


def _frame(model: "Model", text: str, system: str | None, raw: bool) -> "Prompt":
    if not raw and model.tokenizer.has_chat_template:
        opening = [] if system is None else [{"role": "system", "content": system}]
        return [*opening, {"role": "user", "content": text}]
    if system is not None:
        reason = "--raw leaves it out" if raw else "this model has none"
        raise InputError(f"--system needs a chat template, and {reason}.")
    if not raw:
        log.info("This model has no chat template, so it continues the prompt as raw text.")
    return text


def _report(reply: "Generation", context: int) -> None:
    log.info("%s", replies.describe_speed(reply))
    if reply.finish_reason == "length" and reply.prompt_tokens + len(reply.token_ids) == context:
        log.warning("The reply ends here because the context of %s tokens is full.", f"{context:,}")
