"""The scheduler's view of a reply."""

from dataclasses import dataclass, field

from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.pages import NO_SLOT, Sequence


@dataclass(eq=False)
class Job:
    """`sequence` holds the first of `tokens`; a step reads more of them, or draws the next."""

    reply: Reply
    batch: object
    """The same for replies that were submitted together."""
    tokens: list[int]
    """The prompt, and then every token drawn, a stop token too."""
    sequence: Sequence = field(default_factory=lambda: Sequence(NO_SLOT))
    undrawn: int = 0
    """Tokens that submitted steps draw, and that the host has not seen yet."""
    marks: set[int] = field(default_factory=set)
    """Lengths at which a chunk ends, and the sequence is offered to others."""
    awaits: "tuple[Job, int] | None" = None
    """A running job, and the mark at which it will have read this one's beginning."""

    @property
    def unread(self) -> int:
        return len(self.tokens) + self.undrawn - self.sequence.length

    @property
    def drawn(self) -> int:
        return len(self.tokens) + self.undrawn - len(self.reply.prompt)

    @property
    def decoding(self) -> bool:
        return self.drawn > 0 and self.unread == 1

    @property
    def first_draw(self) -> int:
        """The first position whose logits are still needed."""
        observer = self.reply.observer
        return observer.position if observer else len(self.tokens) + self.undrawn - 1

    @property
    def needs_host(self) -> bool:
        """Whether its next step depends on the host having seen the last one's results."""
        reply = self.reply
        return bool(reply.sampler.penalises or reply.constraint or reply.observer)
