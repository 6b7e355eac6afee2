"""Build the `tokenizers` object that encodes text, from tokenizer.json or from GGUF's arrays."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tokenizers import AddedToken, decoders, models, normalizers, processors
from tokenizers import Tokenizer as Backend

from fucina.errors import FormatError, FucinaError, UnsupportedError
from fucina.llm.text import keys, splitting
from fucina.llm.text.embedded import embedding_key, filled_outline
from fucina.llm.text.keys import Metadata, TokenType
from fucina.llm.text.special import looks_like_control

SPACE = "▁"
"""How SentencePiece writes a space."""

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
"""How it writes a byte of a character that has no token."""

_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
# In the vocabulary that has this token, all added tokens but a few take the space after them.
# GGUF has no key that says so.
_EATS_SPACE, _LEAVE_SPACE = "<|placeholder1|>", ("<unk>", "<s>", "<|endoftext|>")
_LONGEST_MERGED_TOKEN = 1024  # Finding a token's merges takes the square of its length.
_BPE_SETTINGS = (
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "fuse_unk",
    "byte_fallback",
    "ignore_merges",
)


def from_json(text: str, origin: str) -> Backend:
    """Load the text of a tokenizer.json. `origin` names it in errors."""
    with _library_errors(origin):
        backend = Backend.from_str(text)
    if not isinstance(backend.model, models.BPE):
        raise UnsupportedError(
            f"{origin} holds a {type(backend.model).__name__} tokenizer. "
            "Only BPE is supported, on bytes or in SentencePiece's style."
        )
    # Settings left over from training would cut, pad or randomise a prompt.
    backend.no_truncation()
    backend.no_padding()
    backend.model.dropout = None
    return backend


def from_metadata(metadata: Metadata) -> Backend:
    model = keys.scalar(metadata, keys.MODEL, keys.NO_TOKENIZER)
    if (key := embedding_key(metadata)) == keys.OUTLINE:
        return _from_outline(metadata)
    if key:
        return from_json(keys.scalar(metadata, key, ""), f"The model's {key}")
    if not keys.has_tokenizer(metadata):
        raise UnsupportedError(
            "The model has no tokenizer, so it takes token ids only. "
            "For text, put its tokenizer.json in the checkpoint's folder."
        )
    if model not in (keys.BYTE_LEVEL, keys.SENTENCEPIECE, keys.MERGED_PIECES):
        raise UnsupportedError(
            f"The tokenizer model {model[:80]!r} is not supported; these are: "
            f"{keys.BYTE_LEVEL} (byte-level BPE), {keys.SENTENCEPIECE} (SentencePiece) and "
            f"{keys.MERGED_PIECES} (the same, with merges)."
        )
    with _library_errors("The model's vocabulary"):
        tokens = list(keys.strings(metadata, keys.TOKENS))
        types = _token_types(metadata, tokens)
        build = _byte_level if model == keys.BYTE_LEVEL else _sentencepiece
        backend = build(metadata, tokens, types)
        greedy = model == keys.SENTENCEPIECE and _EATS_SPACE in tokens
        backend.add_tokens(
            [
                AddedToken(
                    text,
                    normalized=False,
                    special=kind != TokenType.USER_DEFINED,
                    rstrip=greedy and text not in _LEAVE_SPACE,
                )
                for text, kind in zip(tokens, types, strict=True)
                if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
            ]
        )
    return backend


def added_token(fields: Mapping[str, Any]) -> AddedToken:
    """Return a token as tokenizer.json and tokenizer_config.json declare it."""
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return AddedToken(fields["content"], **{flag: fields[flag] for flag in flags if flag in fields})


def is_byte_level(backend: Backend) -> bool:
    """Whether tokens spell bytes, as GPT-2's do, and not characters, as SentencePiece's do."""
    step = backend.pre_tokenizer
    return step is not None and b'"ByteLevel"' in step.__getstate__()


def named_ids(metadata: Metadata) -> dict[str, int]:
    """Return the ids of `bos_token` and its kin, for those that the model has."""
    size = len(keys.strings(metadata, keys.TOKENS))
    ids = {name: keys.token_id(metadata, key, size) for name, key in keys.NAMED_IDS.items()}
    if not embedding_key(metadata) and metadata[keys.MODEL] == keys.SENTENCEPIECE:
        ids |= {n: i for n, i in _SENTENCEPIECE_IDS.items() if ids[n] is None and i < size}
    return {name: index for name, index in ids.items() if index is not None}


@contextmanager
def _library_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except (FucinaError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # The library raises bare Exception, and a panic is not one.
        raise FormatError(
            f"{origin} is damaged: {str(error)[:200]!r}. Download or convert the model again."
        ) from error


def _from_outline(metadata: Metadata) -> Backend:
    """The library takes a vocabulary twice as fast from Python's objects as from JSON."""
    description, origin = filled_outline(metadata), f"The model's {keys.OUTLINE}"
    with _library_errors(origin):
        model, added = description["model"], description["added_tokens"]
        description.update(model=model | {"vocab": {}, "merges": []}, added_tokens=[])
        backend = from_json(json.dumps(description), origin)
        settings = {name: model[name] for name in _BPE_SETTINGS if model.get(name) is not None}
        backend.model = models.BPE(model["vocab"], model["merges"], **settings)
        backend.add_tokens([added_token(fields) for fields in added])
    return backend


def _token_types(metadata: Metadata, tokens: Sequence[str]) -> list[int]:
    types: list[int] = [TokenType.NORMAL] * len(tokens)
    if keys.TOKEN_TYPES in metadata:
        types = keys.numbers(metadata, keys.TOKEN_TYPES, len(tokens))
    # Old converters left tokens such as </s> and <|im_end|> typed as ordinary text.
    named = set(named_ids(metadata).values())
    for index, text in enumerate(tokens):
        if text.startswith("<") and (index in named or looks_like_control(text)):
            types[index] = TokenType.CONTROL
    return types


def _byte_level(metadata: Metadata, tokens: Sequence[str], types: Sequence[int]) -> Backend:
    rule = splitting.by_name(keys.scalar(metadata, keys.PRE, "") or "default")
    vocabulary = {text: index for index, text in enumerate(tokens)}
    merges = _listed_merges(metadata, vocabulary)
    backend = Backend(models.BPE(vocabulary, merges, ignore_merges=rule.whole_words))
    if keys.scalar(metadata, keys.NFC, False):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = rule.pre_tokenizer()
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = _framing(metadata, rule.adds_bos)
    return backend


def _listed_merges(metadata: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in keys.strings(metadata, keys.MERGES):
        left, _, right = merge.partition(" ")
        if not right or left + right not in vocabulary:
            raise keys.damaged(f"the merge {merge[:80]!r} in {keys.MERGES} makes no token")
        merges.append((left, right))
    return merges


def _sentencepiece(metadata: Metadata, tokens: Sequence[str], types: Sequence[int]) -> Backend:
    vocabulary = {text: index for index, text in enumerate(tokens)}
    listed = metadata[keys.MODEL] == keys.MERGED_PIECES
    if listed:
        merges = _listed_merges(metadata, vocabulary)
    else:
        scored = zip(tokens, keys.numbers(metadata, keys.SCORES, len(tokens)), types, strict=True)
        merges = _merges_from_scores(
            {text: score for text, score, kind in scored if kind == TokenType.NORMAL}
        )
    unknown = named_ids(metadata).get("unk_token")
    model = models.BPE(
        vocabulary,
        merges,
        unk_token=None if unknown is None else tokens[unknown],
        fuse_unk=True,
        byte_fallback=True,
    )
    prefix = SPACE if keys.scalar(metadata, keys.ADD_SPACE_PREFIX, not listed) else ""
    backend = Backend(model)
    steps = [normalizers.Prepend(prefix)] if prefix else []
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    backend.decoder = sentencepiece_decoder(bool(prefix))
    if listed and "bos_token" in named_ids(metadata):  # Early files wrongly switch it off.
        metadata = {**metadata, keys.ADD_BOS: True}
    backend.post_processor = _framing(metadata, adds_bos=True)
    return backend


def sentencepiece_decoder(space_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=int(space_prefix))])


def _merges_from_scores(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scored token, leftmost first.

    A merge list knows no positions. Among equal scores (runs of spaces have them), preferring the
    longer left half keeps the leftmost piece growing, which comes to the same.
    """
    ranked = [
        (-score, -cut, text)
        for text, score in scores.items()
        if len(text) <= _LONGEST_MERGED_TOKEN
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    return [(text[:-minus_cut], text[-minus_cut:]) for _, minus_cut, text in sorted(ranked)]


def _framing(metadata: Metadata, adds_bos: bool) -> processors.PostProcessor:
    """Return the step that `add_special_tokens=True` runs."""
    ids = named_ids(metadata)

    def wanted(name: str, key: str, default: bool) -> list[str]:
        if keys.scalar(metadata, key, False) and name not in ids:
            raise keys.damaged(f"{key} is set, but {keys.NAMED_IDS[name]} is missing")
        return [name] if keys.scalar(metadata, key, default) and name in ids else []

    before = wanted("bos_token", keys.ADD_BOS, adds_bos)
    after = wanted("eos_token", keys.ADD_EOS, False)
    return processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=list(ids.items())
    )
