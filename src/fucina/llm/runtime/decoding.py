"""The loop that turns prompts into tokens, for one sequence or for several in step."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext

from fucina.llm.runtime import pages
from fucina.llm.runtime.engine import Chunk, Engine, Submitted
from fucina.llm.runtime.sampling import Sampler
from fucina.progress import progress

Turn = Callable[[], AbstractContextManager[Engine]]
"""Lends the engine for one step, so that other threads get theirs in between."""

_LONG_PROMPT = 1024  # Tokens. A longer prompt gets a progress bar.


def decode(
    turn: Turn,
    sequences: Sequence[pages.Sequence],
    prompts: Sequence[list[int]],
    samplers: Sequence[Sampler],
    count: int,
) -> Generator[list[int], None, None]:
    """Yield the next token of every sequence, `count` times.

    A device that works by itself is given each step before the last one's tokens are read, and
    takes them from its own memory, so it never waits for the host. Penalties rule that out: they
    depend on those tokens.
    """

    def submit(tokens: list[int], feed: Submitted | None = None) -> Submitted:
        parts = zip(sequences, tokens, samplers, strict=True)
        chunks = [Chunk(sequence, [token], [sampler.draw()]) for sequence, token, sampler in parts]
        with turn() as engine:
            return engine.submit(chunks, feed)

    if count == 0:
        return
    with turn() as engine:
        overlap = engine.device.asynchronous and not any(each.penalises for each in samplers)
    del engine  # An unfinished reply must not keep a closed model's memory.

    tokens = [_read(turn, *parts) for parts in zip(sequences, prompts, samplers, strict=True)]
    ahead = None
    for left in reversed(range(count)):
        for sampler, token in zip(samplers, tokens, strict=True):
            sampler.accept(token)
        yield tokens
        if left:
            step = ahead or submit(tokens)
            ahead = submit(tokens, feed=step) if overlap and left > 1 else None
            tokens = step.tokens()


def _read(turn: Turn, sequence: pages.Sequence, prompt: list[int], sampler: Sampler) -> int:
    """Read a prompt a step at a time, and draw the token after it."""
    long = len(prompt) > _LONG_PROMPT
    with progress("Reading the prompt", len(prompt)) if long else nullcontext() as advance:
        while True:
            with turn() as engine:
                tokens, prompt = prompt[: engine.max_tokens], prompt[engine.max_tokens :]
                drawn = engine.step([Chunk(sequence, tokens, [] if prompt else [sampler.draw()])])
            if drawn:
                return drawn[0]
            if advance:
                advance(len(tokens))
