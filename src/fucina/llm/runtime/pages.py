"""Which pages of the KV pool belong to which sequence. Plain bookkeeping, with no device."""

import heapq
from dataclasses import dataclass, field
from itertools import pairwise

from fucina.device.buffer import ceil_div
from fucina.errors import CapacityError
from fucina.llm.kernels.operations import PAGE


@dataclass(eq=False)
class Sequence:
    """The state of one text: `length` positions, kept in `pages`, listed in row `slot`."""

    slot: int
    length: int = 0
    pages: list[int] = field(default_factory=list)


class PageBook:
    """Hands out the lowest free page first, so that only the pool's start needs memory."""

    def __init__(self, pages: int, slots: int) -> None:
        self.pages = pages
        self.slots = slots
        self.high_water = 0
        """No page from this one on has ever been used."""
        self._returned: list[int] = []
        self._free_slots = list(reversed(range(slots)))

    @property
    def free_pages(self) -> int:
        return self.pages - self.high_water + len(self._returned)

    def open(self) -> Sequence:
        if not self._free_slots:
            raise CapacityError(f"{self.slots} sequences are already open. Finish or close one.")
        return Sequence(self._free_slots.pop())

    def close(self, sequence: Sequence) -> None:
        self.rewind(sequence, 0)
        self._free_slots.append(sequence.slot)

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Forget the positions from `length` on."""
        if not 0 <= length <= sequence.length:
            raise ValueError(f"a sequence of {sequence.length} cannot go back to {length}")
        sequence.length = length
        while len(sequence.pages) > ceil_div(length, PAGE):
            heapq.heappush(self._returned, sequence.pages.pop())

    def make_room(self, lengths: dict[Sequence, int]) -> list[Sequence]:
        """Give sequences the pages for new lengths, all or none. Return those that got some."""
        lacks = {
            sequence: missing
            for sequence, length in lengths.items()
            if (missing := ceil_div(length, PAGE) - len(sequence.pages)) > 0
        }
        if (needed := sum(lacks.values())) > self.free_pages:
            raise CapacityError(
                f"The open sequences need room for {needed * PAGE:,} more tokens, and the KV "
                f"pool has {self.free_pages * PAGE:,} of {self.pages * PAGE:,} left. Finish or "
                "close another sequence, or load the model with a larger context."
            )
        for sequence, missing in lacks.items():
            sequence.pages += [self._take() for _ in range(missing)]
        return list(lacks)

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self.high_water += 1
        return self.high_water - 1


def fitting_groups(lengths: list[int], pages: int, most: int) -> list[slice]:
    """Cut sequences of these final lengths into runs of at most `most` that fit in `pages`."""
    starts: list[int] = []
    used = 0
    for index, length in enumerate(lengths):
        needed = ceil_div(length, PAGE)
        if not starts or used + needed > pages or index - starts[-1] == most:
            starts.append(index)
            used = 0
        used += needed
    return [slice(*bounds) for bounds in pairwise([*starts, len(lengths)])]
