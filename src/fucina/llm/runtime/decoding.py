"""The loop that turns prompts into tokens, for one reply or for several in step."""

from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext

from fucina.llm.runtime.engine import Chunk, Engine, Submitted
from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.pages import Sequence
from fucina.progress import progress

Turn = Callable[[], AbstractContextManager[Engine]]
"""Lends the engine for one step, so that other threads get theirs in between."""

_LONG_TEXT = 1024  # tokens


def decode(
    turn: Turn, sequences: Mapping[Reply, Sequence], overlap: bool
) -> Generator[None, None, None]:
    """Give the replies their tokens until all are finished, and pause after each step.

    With `overlap`, the device gets each step before the last one's tokens are read, and takes them
    from its own memory, so it never waits for the host. Penalties rule that out, since they depend
    on those tokens.
    """

    def submit(replies: list[Reply], feed: Submitted | None = None) -> Submitted:
        chunks = [Chunk(sequences[r], r.token_ids[-1:], [r.sampler.draw()]) for r in replies]
        with turn() as engine:
            return engine.submit(chunks, feed)

    for reply, sequence in sequences.items():
        if reply.left:
            _read_prompt(turn, reply, sequence)
    yield
    while replies := [reply for reply in sequences if reply.left]:
        runs_ahead = overlap and not any(reply.sampler.penalises for reply in replies)
        step: Submitted | None = submit(replies)
        while step and any(reply.left for reply in replies):
            # A reply that stops meanwhile only wastes its row of the step that is ahead.
            wanted = runs_ahead and all(reply.left > 1 for reply in replies)
            ahead = submit(replies, feed=step) if wanted else None
            for reply, token in zip(replies, step.tokens(), strict=True):
                if reply.left:
                    reply.take(token)
            step = ahead
            yield


def reading_bar(tokens: int) -> AbstractContextManager[Callable[[int], None]]:
    """Give a function that advances a progress bar, which only a long text gets."""
    if tokens > _LONG_TEXT:
        return progress("Reading the prompt", tokens)
    return nullcontext(lambda count: None)


def _read_prompt(turn: Turn, reply: Reply, sequence: Sequence) -> None:
    reply.start()
    with reading_bar(len(reply.prompt)) as advance:
        while (first := sequence.length) < len(reply.prompt):
            with turn() as engine:
                tokens = reply.prompt[first : first + engine.max_tokens]
                ends = first + len(tokens) == len(reply.prompt)
                drawn = engine.step(
                    [Chunk(sequence, tokens, [reply.sampler.draw()] if ends else [])]
                )
            advance(len(tokens))
    reply.take(drawn[0])
