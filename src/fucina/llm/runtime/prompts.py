"""Turns what a caller gives as a prompt into token ids that the model and its context can take."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fucina.errors import ContextError, InputError
from fucina.llm.text import Tokenizer

Prompt = str | Sequence[int] | NDArray[np.integer] | Sequence[Mapping[str, Any]]
"""Raw text, token ids, or chat messages."""

_TEXT_PART = 2**19  # characters
_NO_LIST = (str, bytes, bytearray, Mapping, Set)


def is_text(prompt: Prompt) -> bool:
    """Tell whether a prompt is raw text or messages, and so needs a tokenizer."""
    if isinstance(prompt, Mapping):
        raise InputError("Chat messages come as a list, even where there is only one.")
    if isinstance(prompt, str):
        return True
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def encode(prompt: Any, tokenizer: Tokenizer, context: int) -> list[int]:
    """Return the ids of raw text, with BOS if the model uses one, or of chat messages."""
    if isinstance(prompt, str):
        refuse_vast(prompt, tokenizer, context)
        return tokenizer.encode(prompt, add_special_tokens=True)
    for message in prompt:
        if isinstance(message, Mapping) and isinstance(text := message.get("content"), str):
            refuse_vast(text, tokenizer, context)
    return tokenizer.encode_chat(prompt)


def is_list(value: object) -> bool:
    """Tell whether a value holds items in order. Text and mappings only seem to."""
    return isinstance(value, Iterable) and not isinstance(value, _NO_LIST)


def checked_ids(token_ids: Iterable[Any], vocabulary: int) -> list[int]:
    plain = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if not is_list(plain):
        raise InputError(f"Expected a list of token ids, not {reprlib.repr(token_ids)}.")
    ids = list(plain)
    for token in ids:
        if not (isinstance(token, int | np.integer) and 0 <= token < vocabulary):
            raise InputError(
                f"{reprlib.repr(token)} is not a token id of this model, whose ids run from 0 "
                f"to {vocabulary - 1:,}."
            )
    return [int(token) for token in ids]


def require_room(tokens: int, context: int, reply: bool) -> None:
    if tokens + reply > context:
        raise ContextError(
            f"The prompt has {tokens:,} tokens, and the context holds {context:,}"
            f"{', the reply included' if reply else ''}. Shorten the prompt, or load the "
            "model with a larger context if it allows one."
        )


def refuse_vast(text: str, tokenizer: Tokenizer, context: int) -> None:
    """Encoding takes 100 times a text's size in memory, so a vast one is tried in parts."""
    tokens = 0
    for start in range(0, len(text) - _TEXT_PART, _TEXT_PART):
        tokens += len(tokenizer.encode(text[start : start + _TEXT_PART]))
        if tokens > 2 * context:  # The cuts add a token or two each.
            raise ContextError(
                f"The prompt has about {tokens:,} tokens in the first {start + _TEXT_PART:,} "
                f"of its {len(text):,} characters, and the context holds {context:,}."
            )
