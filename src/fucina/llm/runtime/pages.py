"""Which pages of the KV pool belong to which sequence. Plain bookkeeping, with no device."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field

from fucina.device.buffer import ceil_div
from fucina.errors import CapacityError
from fucina.llm.kernels.operations import PAGE

NO_SLOT = -1


@dataclass(eq=False)
class Sequence:
    """The state of one text: `length` positions, kept in `pages`.

    `slot` is its row of the page table, and of the recurrent states. A sequence with `NO_SLOT`
    only holds pages, and cannot take part in a step.
    """

    slot: int
    length: int = 0
    pages: list[int] = field(default_factory=list)
    listed: int = 0
    """How many of `pages` the device's page table has right."""


class PageBook:
    """Hands out the lowest free page and slot first, so that only the pool's start needs memory.

    Sequences may share pages. One that is about to write to a shared page gets a copy of it.
    """

    def __init__(self, pages: int, slots: int) -> None:
        self.pages = pages
        self.slots = slots
        self.clear()

    def clear(self) -> None:
        """Forget every sequence."""
        self.high_water = 0
        """No page from this one on has ever been used."""
        self._holders: dict[int, int] = {}
        self._returned: list[int] = []
        self._free_slots = list(range(self.slots))

    @property
    def free_pages(self) -> int:
        return self.pages - self.high_water + len(self._returned)

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    def open(self, slot: bool = True) -> Sequence:
        if slot and not self._free_slots:
            raise CapacityError(f"{self.slots} sequences are already open. Finish or close one.")
        return Sequence(heapq.heappop(self._free_slots) if slot else NO_SLOT)

    def share(self, source: Sequence, length: int, slot: bool = True) -> Sequence:
        """Open a sequence that begins with the first `length` positions of `source`."""
        if not 0 <= length <= source.length:
            raise ValueError(f"a sequence of {source.length} has no prefix of {length}")
        sequence = self.open(slot)
        sequence.length, sequence.pages = length, source.pages[: ceil_div(length, PAGE)]
        for page in sequence.pages:
            self._holders[page] += 1
        return sequence

    def close(self, sequence: Sequence) -> None:
        self.rewind(sequence, 0)
        if sequence.slot != NO_SLOT:
            heapq.heappush(self._free_slots, sequence.slot)
            sequence.slot = NO_SLOT

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Forget the positions from `length` on."""
        if not 0 <= length <= sequence.length:
            raise ValueError(f"a sequence of {sequence.length} cannot go back to {length}")
        sequence.length, kept = length, ceil_div(length, PAGE)
        while len(sequence.pages) > kept:
            self._release(sequence.pages.pop())
        sequence.listed = min(sequence.listed, kept)

    def needed(self, lengths: Mapping[Sequence, int]) -> int:
        """Return the most free pages that `make_room` takes."""
        return sum(
            max(0, ceil_div(length, PAGE) - len(sequence.pages)) + self._writes_shared(sequence)
            for sequence, length in lengths.items()
        )

    def reach(self, needed: int) -> int:
        """Return the high water after `needed` more pages are taken."""
        return min(self.pages, self.high_water + max(0, needed - len(self._returned)))

    def make_room(self, lengths: Mapping[Sequence, int]) -> list[tuple[int, int]]:
        """Give sequences the pages to grow to new lengths, all or none.

        Return the pages to copy before they are written, as pairs of target and source.
        """
        if (needed := self.needed(lengths)) > self.free_pages:
            raise CapacityError(
                f"The open sequences need room for {needed * PAGE:,} more tokens, and the KV "
                f"pool has {self.free_pages * PAGE:,} of {self.pages * PAGE:,} left. Finish or "
                "close another sequence, or load the model with a larger context."
            )
        copies = []
        for sequence, length in lengths.items():
            if self._writes_shared(sequence):
                index = sequence.length // PAGE
                shared, sequence.pages[index] = sequence.pages[index], self._take()
                self._release(shared)
                sequence.listed = min(sequence.listed, index)
                copies.append((sequence.pages[index], shared))
            while len(sequence.pages) * PAGE < length:
                sequence.pages.append(self._take())
        return copies

    def _writes_shared(self, sequence: Sequence) -> bool:
        index, used = divmod(sequence.length, PAGE)
        return used > 0 and self._holders[sequence.pages[index]] > 1

    def _take(self) -> int:
        if self._returned:
            page = heapq.heappop(self._returned)
        else:
            page, self.high_water = self.high_water, self.high_water + 1
        self._holders[page] = 1
        return page

    def _release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            heapq.heappush(self._returned, page)
