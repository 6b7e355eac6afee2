"""Sequences that are kept after their reply, so that a later prompt can begin where they end."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from fucina.llm.kernels.operations import PAGE
from fucina.llm.runtime.pages import PageBook, Sequence

MAX_PREFIXES = 256
_SHORT, _MAX_SHORT = 8 * PAGE, 32
"""Short prefixes are cheap to compute again, so a flood of them must not push out the long ones."""
_STRIDE = 128
"""Lists are compared so many tokens at a time, which is far quicker than one by one."""


class State(Protocol):
    """What scheduling needs of a `StateStore`."""

    pages: PageBook
    recurrent: bool

    def fork(self, source: Sequence, length: int, slot: bool = True) -> Sequence: ...


@dataclass(eq=False)
class Prefix:
    tokens: list[int]
    sequence: Sequence


def common_length(a: list[int], b: list[int], most: int) -> int:
    most, length = min(len(a), len(b), most), 0
    while length + _STRIDE <= most and a[length : length + _STRIDE] == b[length : length + _STRIDE]:
        length += _STRIDE
    while length < most and a[length] == b[length]:
        length += 1
    return length


class PrefixCache:
    """Any beginning of a prefix can be reused, but with recurrent state only the whole of it.

    Prefixes share pages with each other and with running replies. The one used least recently
    gives up its pages first, from its end.
    """

    def __init__(self, state: State, capacity: int = MAX_PREFIXES) -> None:
        self._state, self._book, self._capacity = state, state.pages, capacity
        self._prefixes: list[Prefix] = []  # The one used least recently comes first.

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self._prefixes)

    def find(self, tokens: list[int], most: int) -> tuple[Prefix | None, int]:
        """Return the prefix that saves most of the first `most` tokens, and how many it saves."""
        best, saved = None, 0
        for prefix in self._prefixes:
            length = common_length(prefix.tokens, tokens, most)
            if length > saved and (length == len(prefix.tokens) or not self._state.recurrent):
                best, saved = prefix, length
        return best, saved

    def longest_match(self, tokens: list[int], most: int) -> int:
        """Return how far some prefix agrees with `tokens`, whether or not it can be reused."""
        return max((common_length(each.tokens, tokens, most) for each in self), default=0)

    def resume(self, prefix: Prefix, length: int) -> Sequence:
        """Return a sequence for a step to continue. There must be a free slot."""
        self._touch(prefix)
        return self._state.fork(prefix.sequence, length)

    def keep(self, tokens: list[int], sequence: Sequence) -> None:
        """Keep a copy of as much of `sequence` as `tokens` name."""
        if self.free_slot() or not self._state.recurrent:
            length = min(len(tokens), sequence.length)
            self.adopt(tokens, self._state.fork(sequence, length, slot=False))

    def adopt(self, tokens: list[int], sequence: Sequence) -> None:
        """Like `keep`, but take over the sequence itself."""
        if not self._state.recurrent:  # Its slot can serve another reply.
            sequence, given = self._state.fork(sequence, sequence.length, slot=False), sequence
            self._book.close(given)
        added = Prefix(tokens[: sequence.length], sequence)
        for other in list(self._prefixes):
            if self._covers(other, added):
                self._touch(other)
                self._book.close(sequence)
                return
            if self._covers(added, other):
                self._drop(other)
        self._prefixes.append(added)
        short = [prefix for prefix in self._prefixes if len(prefix.tokens) < _SHORT]
        if not added.tokens:
            self._drop(added)
        elif len(short) > _MAX_SHORT:
            self._drop(short[0])
        elif len(self._prefixes) > self._capacity:
            self._drop(self._prefixes[0])

    def free_slot(self) -> bool:
        """Make sure of a free slot, if the cache holds one. Tell whether there is one."""
        if self._state.recurrent and not self._book.free_slots and self._prefixes:
            self._drop(self._prefixes[0])
        return self._book.free_slots > 0

    def shrink(self, pages: int) -> bool:
        """Let go of up to so many pages, which others may still hold. Tell whether it had any."""
        if not self._prefixes:
            return False
        oldest = self._prefixes[0]
        length = (len(oldest.sequence.pages) - pages) * PAGE
        if length <= 0 or self._state.recurrent:
            self._drop(oldest)
        else:
            self._book.rewind(oldest.sequence, length)
            del oldest.tokens[length:]
        return True

    def clear(self) -> None:
        while self._prefixes:
            self._drop(self._prefixes[-1])

    def _covers(self, prefix: Prefix, other: Prefix) -> bool:
        length = len(other.tokens)
        if self._state.recurrent and len(prefix.tokens) != length:
            return False
        return common_length(prefix.tokens, other.tokens, length) == length

    def _touch(self, prefix: Prefix) -> None:
        self._prefixes.remove(prefix)
        self._prefixes.append(prefix)

    def _drop(self, prefix: Prefix) -> None:
        self._prefixes.remove(prefix)
        self._book.close(prefix.sequence)
