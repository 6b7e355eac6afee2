"""`fucina chat`: a conversation in the terminal."""

from contextlib import closing
from typing import Annotated

import typer

from fucina.cli import replies
from fucina.cli.options import (
    DeterministicOption,
    DeviceOption,
    GpuMemoryOption,
    KvOption,
    ModelArgument,
    QuantOption,
    RevisionOption,
    ThreadsOption,
    VariantOption,
)


def chat_command(
    model: ModelArgument,
    session: Annotated[
        str | None,
        typer.Option(
            "--session",
            metavar="SESSION",
            help="Continue or start this session, and save it at each turn.",
        ),
    ] = None,
    system: replies.SystemOption = None,
    max_tokens: replies.MaxTokensOption = None,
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
) -> None:
    """Talk with a model.

    Type /help there for its commands. From a pipe, each line is a turn.

    \b
    Example:
      fucina chat HuggingFaceTB/SmolLM2-135M-Instruct --session notes
    """
    from fucina.cli.chat.dialogue import Dialogue, require_template
    from fucina.cli.chat.terminal import open_terminal
    from fucina.llm.runtime.loading import LoadSettings, open_runtime
    from fucina.llm.runtime.requests import Options
    from fucina.llm.runtime.sessions.files import checked_name
    from fucina.llm.sources import at_revision

    name = None if session is None else checked_name(session)
    options = Options(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
    )
    settings = LoadSettings(
        device=device,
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
    source = at_revision(model, revision)
    require_template(source)
    with closing(open_runtime(source, settings)) as runtime:
        Dialogue(runtime, name, open_terminal()).run(system, options)
