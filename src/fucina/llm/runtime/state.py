"""What the devices keep of each sequence: its pages of keys and values, and its recurrent state."""

from collections import abc
from dataclasses import dataclass

import numpy as np

from fucina.device import Buffer, Device
from fucina.device.buffer import ceil_div
from fucina.llm.kernels.operations import PAGE
from fucina.llm.runtime.pages import PageBook, Sequence


@dataclass(frozen=True)
class Home:
    """The buffers of the layers that run on one device."""

    device: Device
    pool: Buffer  # [pages, ...]
    page_table: Buffer  # int32 [slots, pages of a context]
    states: Buffer | None  # [slots, elements]
    layers: int  # Those that keep keys and values, or a state.


class StateStore:
    """Carries out on the devices what the page book decides."""

    def __init__(self, pages: PageBook, homes: abc.Sequence[Home]) -> None:
        self.pages = pages
        self._homes = homes
        self._states = [(home.device, home.states) for home in homes if home.states is not None]
        self.recurrent = bool(self._states)
        """Whether a sequence has state that cannot be rewound, only copied whole."""
        self._usable_slots = 0

    def fork(self, source: Sequence, length: int, slot: bool = True) -> Sequence:
        """Return a sequence with the first `length` positions of `source`, copied on write."""
        if not self.recurrent:
            return self.pages.share(source, length, slot)
        if length != source.length:
            raise ValueError("recurrent state is only known at the end of its sequence")
        copy = self.pages.share(source, length)
        self._commit_slot(copy.slot)
        for device, states in self._states:
            device.copy(_row(states, copy.slot), _row(states, source.slot))
        return copy

    def make_room(self, lengths: abc.Mapping[Sequence, int]) -> None:
        """Make it safe for a step to extend sequences to these lengths."""
        if needed := self.pages.needed(lengths):
            for home in self._homes:  # First, since a device may run out of memory here.
                home.device.commit(home.pool[: self.pages.reach(needed)])
            for target, source in self.pages.make_room(lengths):
                for home in self._homes:
                    home.device.copy(_row(home.pool, target), _row(home.pool, source))
        for sequence in lengths:
            if sequence.listed < len(sequence.pages):
                self._list_pages(sequence)

    def parts(self, sequence: Sequence, length: int) -> abc.Iterator[tuple[Device, Buffer]]:
        """Yield the bytes of a sequence's first `length` positions, a page or a state at a time."""
        for home in self._homes:
            for page in sequence.pages[: ceil_div(length, PAGE)]:
                yield home.device, _row(home.pool, page)
        for device, states in self._states:
            yield device, _row(states, sequence.slot)

    def describe(self) -> dict[str, str]:
        """Name what decides the meaning of those bytes, apart from the model."""
        buffers = [home.pool for home in self._homes] + [states for _, states in self._states]
        return {
            "backend": str([(h.device.backend, h.device.toolchain) for h in self._homes]),
            "layers": str([home.layers for home in self._homes]),
            "layout": str([(buffer.dtype.name, buffer.shape[1:]) for buffer in buffers]),
        }

    def _list_pages(self, sequence: Sequence) -> None:
        self._commit_slot(sequence.slot)
        pages = np.array(sequence.pages[sequence.listed :], np.int32)
        for home in self._homes:
            row = home.page_table[sequence.slot : sequence.slot + 1]
            home.device.write(row.view(pages.shape, offset=sequence.listed * pages.itemsize), pages)
        sequence.listed = len(sequence.pages)

    def _commit_slot(self, slot: int) -> None:
        if slot >= self._usable_slots:
            for device, states in self._states:
                device.commit(states[: slot + 1])
            self._usable_slots = slot + 1


def _row(buffer: Buffer, index: int) -> Buffer:
    row = buffer[index : index + 1]
    return row.view((row.nbytes,), np.uint8)
