"""Turn generated ids into text that is safe to send at once."""

import codecs
import reprlib
from collections.abc import Sequence

from fucina.errors import InputError
from fucina.llm.text.channels import start_of_unfinished
from fucina.llm.text.tokenizer import Tokenizer

MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024


class TextStream:
    """The text of one reply. Characters come whole, and no part of a stop string comes at all.

    `context` is the ids that precede the reply. Where the reply is cut depends on its text alone,
    not on its tokens: before the stop string that is complete first.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), context: Sequence[int] = ()
    ) -> None:
        self._pieces = tokenizer._pieces
        self._stops = _checked_stops(stop)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._drop_space = self._pieces.space_prefix and len(context) == 0
        # The context may end inside a character, with up to three of its bytes.
        self._utf8.decode(b"".join(self._pieces[index] for index in context[-3:]))
        self.stop_string: str | None = None
        """The stop string that ended the reply, if one did."""

    def push(self, token_id: int) -> str:
        """Take the next id, and return the text that can now be sent, which may be none."""
        if self.stop_string is not None:
            return ""
        text = self._held + self._utf8.decode(self._pieces[token_id])
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        safe = len(text)
        found = []
        for stop in self._stops:
            if stop[0] not in text:
                continue
            if (start := text.find(stop)) >= 0:
                found.append((start + len(stop), start, stop))
            else:
                safe = min(safe, start_of_unfinished(stop, text))
        if found:
            _, start, self.stop_string = min(found)
            self._held = ""
            return text[:start]
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Return what was held back. A character that the last token left unfinished is dropped."""
        text, self._held = self._held, ""
        return text


def _checked_stops(stop: Sequence[str]) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
        raise InputError(f"stop must be a list of non-empty strings, not {reprlib.repr(stop)}.")
    if len(stops) > MAX_STOP_STRINGS or any(len(s) > MAX_STOP_CHARACTERS for s in stops):
        raise InputError(
            f"There may be at most {MAX_STOP_STRINGS} stop strings, "
            f"of at most {MAX_STOP_CHARACTERS:,} characters each."
        )
    return tuple(stops)


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """Return the bytes of one token. A model may have more logits than there are tokens."""
    return tokenizer._pieces[token_id] if token_id < tokenizer.vocabulary_size else b""
