"""The line that reports a reply's size and speed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fucina.llm.runtime.generation import Generation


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
