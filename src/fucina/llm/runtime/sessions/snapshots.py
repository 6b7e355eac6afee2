"""A session's keys and values, and recurrent state, kept on disk so that they need no computing.

The file is a header's length in eight bytes, the JSON header, the state's bytes, and a CRC-32 of
all that in four. It is only a cache: one that does not fit is ignored.
"""

import json
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fucina.device.buffer import ceil_div
from fucina.llm.kernels.operations import PAGE
from fucina.llm.runtime.runtime import Loaded, Runtime
from fucina.llm.runtime.scheduling.prefixes import common_length
from fucina.llm.runtime.sessions.files import MAX_FILE_BYTES
from fucina.storage import atomic_write, make_private

FORMAT_VERSION = 1


class _UnfitError(Exception):
    """Says why a snapshot cannot be used."""


def save_snapshot(runtime: Runtime, path: Path, tokens: list[int]) -> None:
    """Write as much of the state of `tokens` as the prefix cache holds, if it holds any."""
    make_private(path.parent)
    identity = runtime.identity
    with ExitStack() as writing:  # Other replies need not wait while the disk takes it in.
        with runtime.turn() as loaded:
            prefix, length = loaded.scheduler.cache.find(tokens, len(tokens))
            if prefix is None:
                return
            file = writing.enter_context(atomic_write(path))
            fields = {"version": FORMAT_VERSION, "identity": identity, "tokens": tokens[:length]}
            header = json.dumps(fields).encode()
            opening = len(header).to_bytes(8, "little") + header
            file.write(opening)
            checksum = zlib.crc32(opening)
            for device, buffer in loaded.engine.state.parts(prefix.sequence, length):
                part = device.read(buffer).data
                file.write(part)
                checksum = zlib.crc32(part, checksum)
        file.write(checksum.to_bytes(4, "little"))


def load_snapshot(runtime: Runtime, path: Path, tokens: list[int], least: int = 1) -> str | None:
    """Put a snapshot in the prefix cache, if that saves `least` more of `tokens` than it does now.

    If the state must be computed instead, return what is wrong with the snapshot.
    """
    identity = runtime.identity
    with runtime.turn() as loaded:
        cached = loaded.scheduler.cache.find(tokens, len(tokens))[1]
        if len(tokens) - cached < least:
            return None
        try:
            with path.open("rb") as file:
                held, checksum = _read_header(file, identity)
                useful = common_length(held, tokens, len(tokens))
                if useful < len(held) and loaded.engine.state.recurrent:
                    raise _UnfitError("was saved at another point of the conversation")
                if useful - cached >= least:
                    _read_state(loaded, file, held, checksum)
        except FileNotFoundError:
            return "was not kept" if len(tokens) - cached > PAGE else None
        except OSError as error:
            return f"could not be read ({error.strerror})"
        except _UnfitError as error:
            return str(error)
    return None


def _read_header(file: BinaryIO, identity: dict[str, str]) -> tuple[list[int], int]:
    size = file.read(8)
    header = file.read(min(int.from_bytes(size, "little"), MAX_FILE_BYTES))
    try:
        fields: dict[str, Any] = json.loads(header)
        if fields["version"] != FORMAT_VERSION:
            raise _UnfitError("has another format")
        stated = fields["identity"]
        differing = [name for name, value in identity.items() if stated.get(name) != value]
        tokens = [int(token) for token in fields["tokens"]]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise _UnfitError("is damaged") from None
    if differing:
        raise _UnfitError(f"was saved with another {differing[0]}")
    return tokens, zlib.crc32(size + header)


def _read_state(loaded: Loaded, file: BinaryIO, tokens: list[int], checksum: int) -> None:
    state, scheduler = loaded.engine.state, loaded.scheduler
    if len(tokens) > loaded.engine.plan.context:
        raise _UnfitError("is longer than the context")
    pages = ceil_div(len(tokens), PAGE)
    if not scheduler.cache.free_slot() or not scheduler.roster.find_pages({}, spare=pages):
        raise _UnfitError("finds the pool full of other replies")
    sequence = state.pages.open()
    try:
        state.make_room({sequence: len(tokens)})
        sequence.length = len(tokens)
        for device, buffer in state.parts(sequence, len(tokens)):
            part = file.read(buffer.nbytes)
            if len(part) < buffer.nbytes:
                raise _UnfitError("is cut off")
            device.write(buffer, np.frombuffer(part, np.uint8))
            checksum = zlib.crc32(part, checksum)
        if file.read(5) != checksum.to_bytes(4, "little"):  # Nothing may follow it.
            raise _UnfitError("is damaged")
    except BaseException:
        state.pages.close(sequence)
        raise
    scheduler.cache.adopt(tokens, sequence)
