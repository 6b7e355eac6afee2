"""What the commands that write replies share: their options, and the line that reports speed."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fucina.llm.runtime.generation import Generation

SystemOption = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokensOption = Annotated[
    int | None, typer.Option(help="The longest reply.", show_default="the rest of the context")
]
TemperatureOption = Annotated[float | None, typer.Option(help="0 takes the likeliest token.")]
TopKOption = Annotated[int | None, typer.Option(help="Keep this many tokens; 0 keeps all.")]
TopPOption = Annotated[float | None, typer.Option(help="Keep this much probability.")]
MinPOption = Annotated[
    float | None, typer.Option(help="Drop tokens under this share of the likeliest's chance.")
]
RepetitionPenaltyOption = Annotated[
    float | None, typer.Option(help="Weaken the tokens seen so far; 1 is off.")
]
PresencePenaltyOption = Annotated[
    float | None, typer.Option(help="Subtract this from each token in the reply.")
]
FrequencyPenaltyOption = Annotated[
    float | None, typer.Option(help="Subtract this for each time a token is in the reply.")
]
SeedOption = Annotated[int | None, typer.Option(help="Make the sampling repeatable.")]
ContextOption = Annotated[
    int | None, typer.Option(help="The most tokens.", show_default="the most that fit")
]
DraftOption = Annotated[
    str | None, typer.Option(help="A smaller model that guesses tokens, for speed.")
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
