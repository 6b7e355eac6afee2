"""`fucina chat`: a conversation in the terminal."""

from typing import Annotated

import typer

from fucina.cli import options as o


def chat_command(
    model: o.ModelArgument,
    session: Annotated[
        str | None, typer.Option(help="Continue or start this session, and save it at each turn.")
    ] = None,
    system: o.SystemOption = None,
    max_tokens: o.MaxTokensOption = None,
    temperature: o.TemperatureOption = None,
    top_k: o.TopKOption = None,
    top_p: o.TopPOption = None,
    min_p: o.MinPOption = None,
    repetition_penalty: o.RepetitionPenaltyOption = None,
    presence_penalty: o.PresencePenaltyOption = None,
    frequency_penalty: o.FrequencyPenaltyOption = None,
    seed: o.SeedOption = None,
    quant: o.QuantOption = None,
    kv: o.KvOption = "f16",
    context: o.ContextOption = None,
    draft: o.DraftOption = None,
    lookup: o.LookupOption = False,
    deterministic: o.DeterministicOption = False,
    device: o.DeviceOption = "auto",
    threads: o.ThreadsOption = None,
) -> None:
    """Talk with a model. Type /help there for its commands.

    Example: fucina chat HuggingFaceTB/SmolLM2-135M-Instruct --session notes
    """
    from contextlib import closing

    from fucina.cli.chat.dialogue import Dialogue
    from fucina.cli.chat.terminal import open_terminal
    from fucina.llm.runtime.loading import LoadSettings, open_runtime
    from fucina.llm.runtime.requests import Options
    from fucina.llm.runtime.sessions.files import checked_name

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
        draft=draft,
        lookup=lookup,
    )
    with closing(open_runtime(model, settings)) as runtime:
        Dialogue(runtime, name, open_terminal()).run(system, options)
