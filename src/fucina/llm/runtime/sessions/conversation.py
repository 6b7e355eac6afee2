"""All that a session is, as a value that never changes. A turn makes a new one."""

import json
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

from fucina.errors import InputError

Message = dict[str, Any]


@dataclass(frozen=True)
class SamplerState:
    seed: int = field(default_factory=lambda: secrets.randbits(64))
    position: int = 0


@dataclass(frozen=True)
class Before:
    """What a turn replaced. The tokens were the first `kept` of those after it, and then `tail`."""

    messages: int
    kept: int
    tail: tuple[int, ...]
    sampler: SamplerState


@dataclass(frozen=True)
class Conversation:
    system: str | None = None
    messages: tuple[Message, ...] = ()
    tokens: tuple[int, ...] = ()
    """The last turn's prompt and reply."""
    options: dict[str, Any] = field(default_factory=dict)
    """Of `generate`, in JSON's types. The seed is in `sampler`."""
    sampler: SamplerState = field(default_factory=SamplerState)
    turns: tuple[Before, ...] = ()

    def __post_init__(self) -> None:
        counts = [turn.messages for turn in self.turns]
        if counts != sorted(counts) or not all(0 <= n < len(self.messages) for n in counts):
            raise ValueError("its turns do not fit its messages")

    def all_messages(self) -> list[Message]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*opening, *self.messages]

    def after(self, added: Sequence[Message], tokens: Sequence[int], sampler: SamplerState) -> Self:
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        kept = next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(tokens)))
        before = Before(len(self.messages), kept, self.tokens[kept:], self.sampler)
        return replace(
            self,
            messages=(*self.messages, *added),
            tokens=tuple(tokens),
            sampler=sampler,
            turns=(*self.turns, before),
        )

    def rewound(self, turns: int) -> Self:
        if not isinstance(turns, Integral) or not 0 <= turns <= len(self.turns):
            count = len(self.turns)
            raise InputError(
                f"The session has {count} turn{'s' * (count != 1)}, so it cannot go back {turns!r}."
            )
        if not turns:
            return self
        tokens = self.tokens
        for before in reversed(self.turns[-turns:]):
            tokens = (*tokens[: before.kept], *before.tail)
        return replace(
            self,
            messages=self.messages[: before.messages],
            tokens=tokens,
            sampler=before.sampler,
            turns=self.turns[:-turns],
        )


def plain_copy(value: Any, what: str) -> Any:
    """Return a copy in JSON's types: what is saved must come back the same, and stay our own."""

    def plain(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        raise TypeError(f"{reprlib.repr(item)} is not a JSON value")

    try:
        text = json.dumps(value, default=plain, allow_nan=False, ensure_ascii=False)
        return json.loads(text.encode())  # Encoding refuses a lone surrogate.
    except UnicodeEncodeError:
        raise InputError(
            f"A session cannot hold {what}: it is not Unicode text. Give it as UTF-8."
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A session cannot hold {what}: {error}.") from None
