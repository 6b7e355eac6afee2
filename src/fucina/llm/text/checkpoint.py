"""Turn a checkpoint's tokenizer files into GGUF metadata, by llama.cpp's conventions."""

import json
import re
import reprlib
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import normalizers, pre_tokenizers

from fucina.errors import FormatError, StorageError, UnsupportedError
from fucina.llm.families import has_tokenizer_by_class
from fucina.llm.text import keys, splitting
from fucina.llm.text.backend import (
    BYTE_TOKEN,
    SPACE,
    added_token,
    from_json,
    is_byte_level,
    sentencepiece_decoder,
)
from fucina.llm.text.embedded import embedding_keys
from fucina.llm.text.keys import TokenType
from fucina.llm.text.special import control_tokens, end_of_turn_names
from fucina.progress import log
from fucina.sizes import format_bytes

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "config.json",
    *_TEMPLATE_FILES.values(),
)
"""Every file, relative to a checkpoint's folder, that `tokenizer_metadata` may read."""

MAX_FILE_BYTES = 128_000_000
MAX_VOCABULARY = 2**22

Json = dict[str, Any]
Configs = list[tuple[Path, Any]]
"""The objects that may declare token ids, each with its file, in order of precedence."""


def tokenizer_metadata(folder: Path, vocabulary: int | None = None) -> dict[str, Any]:
    """Return the GGUF keys for a checkpoint's tokenizer.

    `vocabulary` is the number of rows in the model's embedding, to which the tokens are padded.
    """
    path = folder / "tokenizer.json"
    text = _read_text(path)
    if text is None:
        return {keys.MODEL: keys.NO_TOKENIZER}
    config_path, generation_path = folder / "config.json", folder / "generation_config.json"
    config = _read_json(config_path)
    settings = _read_settings(folder)
    backend = from_json(text, str(path))
    _check_size(backend, vocabulary, path)
    _apply_class(backend, settings, config)
    _add_declared_tokens(backend, settings, folder)

    description = json.loads(backend.to_str())
    tokens, types = _token_table(backend, description, vocabulary)
    templates = _chat_templates(folder, settings)
    metadata = _model_keys(backend, description["model"], tokens, types, path)
    configs = [
        (generation_path, _read_json(generation_path)),
        (config_path, config),
        (config_path, config.get("text_config")),
    ]
    named = _named_ids(tokens, settings, configs)
    metadata |= {keys.NAMED_IDS[name]: index for name, index in named.items()}
    metadata |= _framing_keys(backend, named)

    controls = {tokens[i]: i for i, kind in enumerate(types) if kind == TokenType.CONTROL}
    written = "".join(templates.values())
    stops = [controls[name] for name in end_of_turn_names(controls) if name in written]
    stops += _declared_ids(configs, "eos_token", len(tokens))
    metadata |= _stop_keys(named.get("eos_token"), stops)
    metadata |= _template_keys(templates)
    metadata[keys.TOKENS] = tokens
    metadata[keys.TOKEN_TYPES] = np.array(types, np.int32)
    return metadata | embedding_keys(description, metadata)


def _read_text(path: Path) -> str | None:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise FormatError(
                f"{path} has {format_bytes(size)}; the limit is {format_bytes(MAX_FILE_BYTES)}."
            )
        return path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise FormatError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _read_json(path: Path) -> Json:
    text = _read_text(path)
    try:
        value = {} if text is None else json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # JSON can spell lone surrogates.
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}. Download it again.") from error
    if not isinstance(value, dict):
        raise FormatError(f"{path} must hold a JSON object. Download it again.")
    return value


def _read_settings(folder: Path) -> Json:
    settings = _read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # With that key, the older file is out of date.
        settings |= _read_json(folder / "special_tokens_map.json")
    return settings


def _check_size(backend: Backend, vocabulary: int | None, path: Path) -> None:
    needed = max(backend.get_vocab(with_added_tokens=False).values(), default=0) + 1
    if vocabulary is not None and needed > vocabulary:
        raise FormatError(
            f"{path} has {needed:,} tokens, but the model has only {vocabulary:,}. "
            "Use the tokenizer that the model was trained with."
        )
    if (size := vocabulary or needed) > MAX_VOCABULARY:
        raise FormatError(f"{path} would need {size:,} tokens; the limit is {MAX_VOCABULARY:,}.")


def _apply_class(backend: Backend, settings: Json, config: Json) -> None:
    """Make the changes that transformers makes on loading, so that our ids are its ids.

    For most models it takes tokenizer.json as it is. For the oldest types it keeps the vocabulary,
    and takes the rules for cutting text from the class that tokenizer_config.json names.
    """
    if not has_tokenizer_by_class(config.get("model_type")):
        return
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    prefix = settings.get("add_prefix_space")
    if name == "GPT2Tokenizer":
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
    elif name == "LlamaTokenizer" and not is_byte_level(backend):
        scheme = "never" if prefix is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        backend.decoder = sentencepiece_decoder(prefix is not False)


def _content(token: object) -> str | None:
    """A token is declared as its text, or as an object that holds it."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def _add_declared_tokens(backend: Backend, settings: Json, folder: Path) -> None:
    """Add the tokens that the settings declare, and that tokenizer.json may lack."""
    try:
        declared = settings.get("added_tokens_decoder") or {}
        backend.add_tokens([added_token(declared[index]) for index in sorted(declared, key=int)])
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        named = [settings.get(name) for name in keys.NAMED_IDS]
        named += extra.values() if isinstance(extra, dict) else extra or []
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"{folder / 'tokenizer_config.json'} declares its added tokens wrongly ({error!r}). "
            "Download it again."
        ) from error
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens(
        [text for text in map(_content, named) if text and text not in added]
    )


def _token_table(
    backend: Backend, description: Json, vocabulary: int | None
) -> tuple[list[str], list[int]]:
    """Return each id's text and type. Added tokens past the embedding leave `description`."""
    ordinary = description["model"]["vocab"]
    if vocabulary is None:
        vocabulary = max(backend.get_vocab().values(), default=0) + 1
    description["added_tokens"] = [t for t in description["added_tokens"] if t["id"] < vocabulary]

    tokens = [f"[PAD{index}]" for index in range(vocabulary)]
    types: list[int] = [TokenType.UNUSED] * vocabulary
    has_bytes = description["model"]["byte_fallback"]
    for text, index in ordinary.items():
        tokens[index] = text
        types[index] = (
            TokenType.BYTE if has_bytes and BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL
        )
    controls = control_tokens(backend)
    for token in description["added_tokens"]:
        index = token["id"]
        tokens[index] = token["content"]
        types[index] = TokenType.CONTROL if index in controls else TokenType.USER_DEFINED
    return tokens, types


def _model_keys(
    backend: Backend, model: Json, tokens: list[str], types: list[int], path: Path
) -> dict[str, Any]:
    if is_byte_level(backend):
        metadata: dict[str, Any] = {keys.MODEL: keys.BYTE_LEVEL}
        if name := splitting.recognise(backend.pre_tokenizer, model["ignore_merges"]):
            metadata[keys.PRE] = name
        else:
            log.info("GGUF has no name for how %s cuts text: other programs' ids may differ.", path)
        return metadata | {keys.MERGES: [" ".join(pair) for pair in model["merges"]]}

    if SPACE not in model["vocab"]:
        raise UnsupportedError(f"{path} is neither byte-level BPE nor in SentencePiece's style.")
    if model["unk_token"] in model["vocab"]:
        types[model["vocab"][model["unk_token"]]] = TokenType.UNKNOWN
    # Only the order of scores matters: a token is as good as the first merge that makes it.
    ranks: dict[str, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(left + right, len(ranks))
    pieces = backend.encode("a", add_special_tokens=False).tokens
    return {
        keys.MODEL: keys.SENTENCEPIECE,
        keys.PRE: "default",
        keys.SCORES: np.array([-ranks.get(text, len(ranks)) for text in tokens], np.float32),
        keys.ADD_SPACE_PREFIX: "".join(pieces).startswith(SPACE),
    }


def _declared_ids(configs: Configs, name: str, size: int) -> list[int]:
    """Return the ids that the configs give for a token. Defaults left in them may not exist."""
    ids = []
    for path, config in configs:
        value = config.get(f"{name}_id") if isinstance(config, dict) else None
        if value is None:
            continue
        for index in value if isinstance(value, list) else [value]:
            if type(index) is not int:
                raise FormatError(
                    f"{name}_id in {path} holds {reprlib.repr(index)}. "
                    "Write each id as a whole number, with no point or quotes."
                )
            ids.append(index)
    return [index for index in ids if 0 <= index < size]


def _named_ids(tokens: list[str], settings: Json, configs: Configs) -> dict[str, int]:
    ids = {text: index for index, text in enumerate(tokens)}
    named = {}
    for name in keys.NAMED_IDS:
        if (text := _content(settings.get(name))) in ids:
            named[name] = ids[text]
        elif declared := _declared_ids(configs, name, len(tokens)):
            named[name] = declared[0]
    return named


def _framing_keys(backend: Backend, named: dict[str, int]) -> dict[str, bool]:
    framed = backend.encode("a", add_special_tokens=True).ids
    return {
        keys.ADD_BOS: len(framed) > 1 and framed[0] == named.get("bos_token"),
        keys.ADD_EOS: len(framed) > 1 and framed[-1] == named.get("eos_token"),
    }


def _stop_keys(eos: int | None, stops: list[int]) -> dict[str, Any]:
    """GGUF has keys for two stop ids besides EOS, so the whole set goes in a key of ours too."""
    others = [index for index in dict.fromkeys(stops) if index != eos]
    metadata: dict[str, Any] = dict(zip((keys.EOT_ID, keys.EOM_ID), others, strict=False))
    if every := sorted(others if eos is None else [eos, *others]):
        metadata[keys.STOP_IDS] = np.array(every, np.int32)
    return metadata


def _chat_templates(folder: Path, settings: Json) -> dict[str, str]:
    files = {name: _read_text(folder / file) for name, file in _TEMPLATE_FILES.items()}
    if any(files.values()):
        return {name: text for name, text in files.items() if text}
    declared = settings.get("chat_template") or []
    entries = [{"name": "default", "template": declared}] if isinstance(declared, str) else declared
    templates = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        match entry:
            case {"name": str(name), "template": str(text)}:
                templates[re.sub(r"[^A-Za-z0-9]", "_", name)] = text
            case _:
                raise FormatError(
                    f"The chat_template in {folder / 'tokenizer_config.json'} must be a string, "
                    'or a list of objects with a "name" and a "template".'
                )
    return templates


def _template_keys(templates: dict[str, str]) -> dict[str, Any]:
    others = sorted(templates.keys() - {"default"})
    metadata: dict[str, Any] = {f"{keys.CHAT_TEMPLATE}.{name}": templates[name] for name in others}
    if others:
        metadata[keys.CHAT_TEMPLATE_NAMES] = others
    if "default" in templates:
        metadata[keys.CHAT_TEMPLATE] = templates["default"]
    return metadata
