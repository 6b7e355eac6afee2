"""An allocation, held in as many of WebGPU's buffers as it takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fucina.device.buffer import ALIGNMENT, round_up
from fucina.device.webgpu.queue import Queue
from fucina.errors import CapacityError
from fucina.sizes import format_bytes

_LEAST_COMMITTED = 16 << 20


@dataclass(frozen=True)
class Piece:
    """The bytes from `start` to `end` lie in `buffer`, whose own first byte stands for `origin`."""

    start: int
    end: int
    buffer: Any
    origin: int
    joined: bool = False


class Stretch(NamedTuple):
    buffer: Any
    offset: int
    nbytes: int


class GpuMemory:
    """It is cut into pieces of `piece_bytes`. A view that a kernel binds across a cut is moved
    to a piece of its own. `reserved` memory has one piece, which is replaced as it grows."""

    address = 0

    def __init__(self, queue: Queue, nbytes: int, piece_bytes: int, reserved: bool = False) -> None:
        self.nbytes, self._queue, self._piece_bytes = nbytes, queue, piece_bytes
        self._size = size = round_up(max(nbytes, 1), ALIGNMENT)
        if reserved and size <= piece_bytes:
            queue.promised[self] = size
            size = self._next_size(_LEAST_COMMITTED)
            queue.promised[self] -= size
        self._pieces = [
            self._new_piece(start, min(start + piece_bytes, size))
            for start in range(0, size, piece_bytes)
        ]

    def commit(self, end: int) -> None:
        old = self._pieces[-1]
        if end > old.end:
            size = self._next_size(max(round_up(end, ALIGNMENT), 2 * old.end))
            self._pieces = [self._moved(0, size)]
            self._queue.promised[self] = self._size - size
            self._queue.destroy(old.buffer)

    def _next_size(self, wanted: int) -> int:
        """A part is held beside the whole while it moves there, so it must fit in what is spare."""
        return wanted if wanted < min(self._size, self._queue.spare) else self._size

    def stretches(self, offset: int, nbytes: int) -> Iterator[Stretch]:
        for piece in self._pieces:
            start, end = max(offset, piece.start), min(offset + nbytes, piece.end)
            if start < end:
                yield Stretch(piece.buffer, start - piece.origin, end - start)

    def piece_with(self, offset: int, nbytes: int) -> Piece:
        """Return the one piece that holds all that is committed of a view."""
        offset = min(offset, self._size - 1)
        self.commit(offset + 1)
        end = offset + max(nbytes, 1)
        touched = [piece for piece in self._pieces if piece.start < end and offset < piece.end]
        if len(touched) == 1:
            return touched[0]
        # Views that were joined before stay whole.
        start = min([offset - offset % ALIGNMENT, *(p.start for p in touched if p.joined)])
        end = max([round_up(end, ALIGNMENT), *(p.end for p in touched if p.joined)])
        if end - start > self._piece_bytes:
            raise CapacityError(
                f"Overlapping views span {format_bytes(end - start)}, and a buffer of this "
                f"adapter holds {format_bytes(self._piece_bytes)}."
            )
        joined = replace(self._moved(start, end), joined=True)
        self._pieces = [
            *(replace(p, end=min(p.end, start)) for p in self._pieces if p.start < start),
            joined,
            *(replace(p, start=max(p.start, end)) for p in self._pieces if p.end > end),
        ]
        return joined

    def _new_piece(self, start: int, end: int) -> Piece:
        return Piece(start, end, self._queue.new_buffer(end - start), start)

    def _moved(self, start: int, end: int) -> Piece:
        piece, done = self._new_piece(start, end), 0
        for source in self.stretches(start, end - start):
            self._queue.copy(piece.buffer, done, *source)
            done += source.nbytes
        self._queue.moves += 1
        return piece
