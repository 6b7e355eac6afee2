"""What the commands that write replies share: their options, and the line that reports speed."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fucina.llm.runtime.generation import Generation

SystemOption = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
MaxTokensOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="N",
        help="The most tokens in a reply.",
        show_default="the rest of the context",
    ),
]
TemperatureOption = Annotated[
    float | None,
    typer.Option(metavar="X", help="Higher is more random; 0 takes the likeliest token."),
]
TopKOption = Annotated[
    int | None, typer.Option(metavar="N", help="Draw from the N likeliest tokens; 0 is all.")
]
TopPOption = Annotated[
    float | None,
    typer.Option(metavar="X", help="Draw from the likeliest tokens that hold this probability."),
]
MinPOption = Annotated[
    float | None,
    typer.Option(metavar="X", help="Drop tokens under this share of the likeliest's chance."),
]
RepetitionPenaltyOption = Annotated[
    float | None, typer.Option(metavar="X", help="Weaken the tokens seen so far; 1 is off.")
]
PresencePenaltyOption = Annotated[
    float | None,
    typer.Option(metavar="X", help="Lower the logit of each token in the reply by this."),
]
FrequencyPenaltyOption = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="Lower a token's logit by this for each time it is in the reply."
    ),
]
SeedOption = Annotated[int | None, typer.Option(metavar="N", help="Make the sampling repeatable.")]
ContextOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="The most tokens, prompt and reply together.",
        show_default="the most that fit",
    ),
]
DraftOption = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="A smaller model that guesses tokens, for speed."),
]
LookupOption = Annotated[
    bool, typer.Option("--lookup", help="Guess tokens from the text so far, for speed.")
]


def describe_speed(reply: "Generation") -> str:
    text = f"Prompt: {reply.prompt_tokens:,} tokens"
    if reply.cached_tokens:
        text += f" ({reply.cached_tokens:,} cached)"
    if reply.prompt_seconds:
        computed = reply.prompt_tokens - reply.cached_tokens
        text += f", {computed / reply.prompt_seconds:,.0f} tokens/s"
    text += f"; reply: {len(reply.token_ids):,} tokens"
    if reply.decode_seconds:
        text += f", {reply.decode_steps / reply.decode_seconds:,.1f} tokens/s"
    return text
