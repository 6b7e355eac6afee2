"""The bytes that each token id stands for."""

import operator
import reprlib
from typing import SupportsIndex

from tokenizers import Tokenizer as Backend

from fucina.errors import InputError
from fucina.llm.text import keys
from fucina.llm.text.backend import BYTE_TOKEN, SPACE, is_byte_level

# Byte-level BPE writes a visible Latin-1 byte as itself, and the others in order from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class Pieces:
    """A table from id to bytes, filled in as ids are asked for. A piece may split a character."""

    def __init__(self, backend: Backend, metadata: keys.Metadata) -> None:
        self.size = len(keys.strings(metadata, keys.TOKENS))
        self._backend = backend
        self._byte_level = is_byte_level(backend)
        self._known: dict[int, bytes] = {}
        if self._byte_level:  # Added tokens are stored as plain text.
            added = backend.get_added_tokens_decoder()
            self._known = {index: token.content.encode() for index, token in added.items()}
        if keys.TOKEN_TYPES in metadata:
            types = keys.numbers(metadata, keys.TOKEN_TYPES, self.size)
            unused = keys.TokenType.UNUSED.value
            self._known |= {index: b"" for index, kind in enumerate(types) if kind == unused}
        decoder = backend.decoder
        self.space_prefix = decoder is not None and decoder.decode([SPACE + "a"]) == "a"
        """Whether encoding puts a space before the text, which decoding must take away."""

    def __getitem__(self, token_id: SupportsIndex) -> bytes:
        try:
            index = operator.index(token_id)
        except TypeError:
            raise InputError(f"A token id is an integer, not {reprlib.repr(token_id)}.") from None
        if (piece := self._known.get(index)) is None:
            if not 0 <= index < self.size:
                raise InputError(f"Token id {index} is out of range: ids are 0 to {self.size - 1}.")
            piece = self._known[index] = self._spell(self._backend.id_to_token(index) or "")
        return piece

    def _spell(self, text: str) -> bytes:
        if self._byte_level:
            try:
                return bytes(_BYTE_OF[character] for character in text)
            except KeyError:
                return text.encode()
        if byte := BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(byte[1])
        return text.replace(SPACE, " ").encode()
