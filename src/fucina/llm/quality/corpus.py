"""Reads a text, and cuts its tokens into chunks."""

import codecs
import reprlib

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import FormatError, InputError, StorageError
from fucina.llm.gguf import Metadata
from fucina.llm.sources import SourceName, file_path
from fucina.llm.text import backend
from fucina.sizes import format_bytes

MAX_TEXT_BYTES = 16_000_000
CHUNK, SHORTEST_CHUNK = 512, 4


def read_text(name: SourceName) -> str:
    """Return the text in a file or a pipe, with plain line ends and without the last one."""
    path = file_path(name)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        shown = str(path) if len(str(path)) < 200 else reprlib.repr(str(path))
        raise StorageError(f"Could not read the text file {shown}: {error.strerror}.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} has more than {format_bytes(MAX_TEXT_BYTES)}. A few hundred kB are enough."
        )
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise FormatError(f"{path} is not text in UTF-8. Save it as plain text in UTF-8.")
    if not text.strip():
        raise InputError(f"{path} is empty. Give a text like those that the model will read.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


class Corpus:
    """A text's tokens. What looks like a control token in it stays text."""

    def __init__(self, text: str, metadata: Metadata) -> None:
        encoder = backend.from_metadata(metadata)
        encoder.encode_special_tokens = True
        bare, framed = (encoder.encode("a", add_special_tokens=add).ids for add in (False, True))
        self._bos = None if framed[: len(bare)] == bare else framed[0]
        ids = encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        self.tokens = np.array(ids if self._bos is None else [self._bos, *ids], np.int32)

    def chunks(self, length: int) -> Array:
        """Return all whole chunks, `[chunks, length]`. BOS, if any, replaces each first token."""
        chunks = self.tokens[: len(self.tokens) // length * length].reshape(-1, length).copy()
        if self._bos is not None:
            chunks[:, 0] = self._bos
        return chunks


def first_scored(length: int) -> int:
    """Only the second half of a chunk has context enough. Its last position predicts nothing."""
    return length // 2
