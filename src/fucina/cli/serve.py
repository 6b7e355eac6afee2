"""`fucina serve`: OpenAI's and Anthropic's APIs over one or more models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from fucina.cli import replies
from fucina.cli.options import (
    DeterministicOption,
    DeviceOption,
    GpuMemoryOption,
    KvOption,
    QuantOption,
    ThreadsOption,
    expand_home,
)
from fucina.errors import InputError
from fucina.extras import needing

if TYPE_CHECKING:
    from socket import socket

    from fucina.llm.runtime.requests import Options
    from fucina.llm.server.guards import Access
    from fucina.llm.server.plan import Plan


def serve_command(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help="Hub ids, checkpoint folders, .gguf files or short names.",
            show_default="all registered",
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port; 0 takes a free one.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar="FUCINA_API_KEY", metavar="KEY", help="The key that clients must send."
        ),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Let other machines in without a key.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="HOSTNAME", help="A name that clients reach it by. May be repeated."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="A web origin that may call it. May be repeated."),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The budget of all models, such as 8G.",
            show_default="what is free",
        ),
    ] = None,
    unload_after: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Free a model that is idle for so long."),
    ] = None,
    queue: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="How many replies may wait for a model; more get 429."
        ),
    ] = 256,
    replicas: Annotated[
        int | None,
        typer.Option(
            min=1, max=1024, metavar="N", help="Run so many engines behind this address, on Ray."
        ),
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="CLUSTER",
            help="The Ray cluster for the replicas: HOST:PORT, auto or local.",
            show_default="local",
        ),
    ] = None,
    chat_template: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            callback=expand_home,
            help="A Jinja file that replaces the model's template.",
        ),
    ] = None,
    chat_template_kwargs: Annotated[
        str, typer.Option(metavar="JSON", help="A JSON object of variables for the template.")
    ] = "{}",
    max_tokens: replies.MaxTokensOption = None,
    temperature: replies.TemperatureOption = None,
    top_k: replies.TopKOption = None,
    top_p: replies.TopPOption = None,
    min_p: replies.MinPOption = None,
    repetition_penalty: replies.RepetitionPenaltyOption = None,
    presence_penalty: replies.PresencePenaltyOption = None,
    frequency_penalty: replies.FrequencyPenaltyOption = None,
    quant: QuantOption = None,
    kv: KvOption = "f16",
    context: replies.ContextOption = None,
    draft: replies.DraftOption = None,
    lookup: replies.LookupOption = False,
    deterministic: DeterministicOption = False,
    device: DeviceOption = "auto",
    gpu_memory: GpuMemoryOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Serve models to clients of OpenAI's and Anthropic's APIs.

    --max-tokens and the sampling options hold where a request sets none.

    \b
    Example:
      fucina serve HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from fucina.llm.runtime.loading import LoadSettings
    from fucina.llm.server.app import Server, listen
    from fucina.llm.server.catalogue import read_template
    from fucina.llm.server.guards import Access
    from fucina.llm.server.plan import Plan
    from fucina.sizes import parse_size

    access = Access(host, api_key, no_api_key, allow_host or (), allow_origin or ())
    defaults = _defaults(
        max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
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
        gpu_memory=gpu_memory,
        chat_template=None if chat_template is None else read_template(chat_template),
        memory=None if memory is None else parse_size(memory, "--memory"),
        queue=queue,
    )
    arguments = _template_arguments(chat_template_kwargs)
    plan = Plan(models or [], settings, unload_after, defaults, arguments)
    with listen(host, port) as listener:
        if replicas is None and ray is None:
            Server(plan.service(), access, listener).run_until_stopped()
        else:
            _serve_on_ray(plan.portable(), replicas or 1, ray, access, listener)


def _serve_on_ray(
    plan: "Plan", replicas: int, address: str | None, access: "Access", listener: "socket"
) -> None:
    from fucina.cluster.connection import LOCAL, connected

    least_cpus = replicas * (plan.settings.threads or 1)
    with connected(LOCAL if address is None else address, least_cpus) as nodes:
        with needing("ray", "Serving replicas"):
            from fucina.llm.server.replicas.on_ray import serve_replicas
        serve_replicas(plan, replicas, nodes, access, listener)


def _defaults(max_tokens: int | None, **sampling: Any) -> "Options":
    from fucina.llm.runtime.sampling import Sampling

    chosen = {name: value for name, value in sampling.items() if value is not None}
    Sampling(**chosen)  # A value out of range is refused now, and not with each request.
    return cast("Options", chosen if max_tokens is None else chosen | {"max_tokens": max_tokens})


def _template_arguments(text: str) -> dict[str, Any]:
    from fucina.llm.text.channels import json_object

    if (arguments := json_object(text)) is None:
        example = '{"enable_thinking": false}'
        raise InputError(f"--chat-template-kwargs takes a JSON object, such as '{example}'.")
    return arguments
