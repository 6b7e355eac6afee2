"""GGUF's conventions for a tokenizer, and checked access to its keys."""

import reprlib
from collections.abc import Mapping, Sequence
from enum import IntEnum
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from fucina.errors import FormatError

Metadata = Mapping[str, Any]
T = TypeVar("T")

MODEL = "tokenizer.ggml.model"
PRE = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"
SCORES = "tokenizer.ggml.scores"
MERGES = "tokenizer.ggml.merges"
ADD_BOS = "tokenizer.ggml.add_bos_token"
ADD_EOS = "tokenizer.ggml.add_eos_token"
ADD_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
NFC = "tokenizer.ggml.normalizer.nfc"
EOT_ID = "tokenizer.ggml.eot_token_id"
EOM_ID = "tokenizer.ggml.eom_token_id"
TOKENIZER_JSON = "tokenizer.huggingface.json"
CHAT_TEMPLATE = "tokenizer.chat_template"
CHAT_TEMPLATE_NAMES = "tokenizer.chat_templates"
STOP_IDS = "fucina.stop_ids"
OUTLINE = "fucina.tokenizer_outline"

NAMED_IDS = {
    "bos_token": "tokenizer.ggml.bos_token_id",
    "eos_token": "tokenizer.ggml.eos_token_id",
    "unk_token": "tokenizer.ggml.unknown_token_id",
    "pad_token": "tokenizer.ggml.padding_token_id",
}
"""The key for each token that tokenizer_config.json and chat templates know by name."""

# The values of MODEL.
BYTE_LEVEL, SENTENCEPIECE, NO_TOKENIZER = "gpt2", "llama", "none"
MERGED_PIECES = "gemma4"  # SentencePiece's spelling, with a list of merges in place of scores.

_NO_ID = (-1, 2**32 - 1)  # How converters have written "this model has no such token".


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def damaged(problem: str) -> FormatError:
    return FormatError(f"The model's tokenizer is damaged: {problem}. Convert the model again.")


def has_tokenizer(metadata: Metadata) -> bool:
    return scalar(metadata, MODEL, NO_TOKENIZER) not in (NO_TOKENIZER, "no_vocab")


def scalar(metadata: Metadata, key: str, default: T) -> T:
    """Return a key's value, which must have the type of `default`."""
    value = metadata.get(key, default)
    if isinstance(value, np.generic):  # A source keeps each number's stored type, for a copy.
        value = value.item()
    if not isinstance(value, type(default)):
        raise damaged(f"{key} is {reprlib.repr(value)}, not a {type(default).__name__}")
    return value


def strings(metadata: Metadata, key: str) -> Sequence[str]:
    """Return an array of strings, without decoding it."""
    value = metadata.get(key)
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise damaged(f"{key} is missing, or is not an array of strings")
    return value


def numbers(metadata: Metadata, key: str, count: int | None = None) -> list[Any]:
    """Return a numeric array, which must have `count` elements if that is given."""
    value: Any = metadata.get(key)
    if getattr(value, "ndim", 0) != 1:
        raise damaged(f"{key} is missing, or is not an array of numbers")
    if count is not None and len(value) != count:
        raise damaged(f"{key} has {len(value):,} entries for {count:,} tokens")
    return list(value.tolist())


def token_id(metadata: Metadata, key: str, size: int) -> int | None:
    """Return the id that a key holds, if any, in a vocabulary of `size` tokens."""
    value = metadata.get(key)
    if value is None or (isinstance(value, Integral) and value in _NO_ID):
        return None
    return checked_id(value, key, size)


def checked_id(value: object, key: str, size: int) -> int:
    if not isinstance(value, Integral) or not 0 <= int(value) < size:
        raise damaged(f"{key} holds {reprlib.repr(value)}, which is no id of its {size:,} tokens")
    return int(value)
