"""tokenizer.json inside a GGUF file, without a second copy of what GGUF's own arrays hold.

In its outline, the vocabulary is a count of the first tokens, and merges that are null are GGUF's.
"""

import json
from typing import Any

from fucina.llm.text import keys
from fucina.llm.text.keys import Metadata


def embedding_keys(description: dict[str, Any], metadata: Metadata) -> dict[str, str]:
    """Return the key that holds a tokenizer.json, beside the arrays that were made of it."""
    model = dict(description["model"])
    if model["vocab"] == _vocabulary(metadata, len(model["vocab"])):
        model["vocab"] = len(model["vocab"])
    if keys.MERGES in metadata and all(merge.count(" ") == 1 for merge in metadata[keys.MERGES]):
        model["merges"] = None
    outline = description | {"model": model}
    return {keys.OUTLINE: json.dumps(outline, ensure_ascii=False, separators=(",", ":"))}


def embedding_key(metadata: Metadata) -> str | None:
    """Return the key that holds a file's tokenizer.json, if one does."""
    return next((key for key in (keys.OUTLINE, keys.TOKENIZER_JSON) if key in metadata), None)


def filled_outline(metadata: Metadata) -> dict[str, Any]:
    """Return the contents of tokenizer.json, with each merge as a pair."""
    try:
        description: dict[str, Any] = json.loads(keys.scalar(metadata, keys.OUTLINE, ""))
        model = description["model"]
        if isinstance(model["vocab"], int):
            model["vocab"] = _vocabulary(metadata, model["vocab"])
        _require_list(description["added_tokens"])
        if model["merges"] is None:
            pairs = (merge.split(" ") for merge in keys.strings(metadata, keys.MERGES))
        else:
            pairs = (_require_list(pair) for pair in _require_list(model["merges"]))
        model["merges"] = list(map(tuple, pairs))
        return description
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise keys.damaged(f"{keys.OUTLINE} is no outline of a tokenizer.json") from error


def _require_list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError("a list is wanted")
    return value


def _vocabulary(metadata: Metadata, count: int) -> dict[str, int]:
    return dict(zip(keys.strings(metadata, keys.TOKENS), range(count), strict=False))
