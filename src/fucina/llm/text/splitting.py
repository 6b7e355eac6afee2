"""The ways in which byte-level BPE cuts text into words, by their `tokenizer.ggml.pre` names."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers
from tokenizers.pre_tokenizers import PreTokenizer

from fucina.errors import UnsupportedError


class Splitting(NamedTuple):
    names: str  # Separated by spaces. We write the first, and read them all.
    patterns: tuple[str, ...]  # Each cuts further the pieces that the one before it left.
    whole_words: bool = False  # A word that is a token is taken without consulting the merges.
    adds_bos: bool = False  # Unless the file says otherwise.

    def pre_tokenizer(self) -> PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASIAN = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
_PUNCTUATION = r"!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}"
# Letters with a case, less the scripts and blocks that DeepSeek's list of them leaves out.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2F}"
    r"\x{A790}-\x{AB6F}\x{10570}-\x{105BF}\x{10D40}-\x{10D8F}\x{16E40}-\x{1DFFF}]]"
)
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str, letter: str = r"\p{L}") -> str:
    symbols = r" ?[^\s" + letter + r"\p{N}]+[\r\n]*"
    return f"(?i:{_CONTRACTION})|{_LEAD}[{letter}]+|{number}|{symbols}|{_SPACES}"


def _cased_words(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return "|".join((words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_SPLITTINGS = (
    Splitting("gpt-2 phi-2 mpt olmo jais gigachat exaone4 trillion granite-docling", (_GPT2,)),
    Splitting("smollm starcoder refact command-r codeshell exaone minerva-7b", (r"\p{N}", _GPT2)),
    Splitting(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2",
        (_words(r"\p{N}{1,3}"),),
        whole_words=True,
        adds_bos=True,
    ),
    Splitting("dbrx smaug-bpe", (_words(r"\p{N}{1,3}"),)),
    Splitting("qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan", (_words(r"\p{N}"),)),
    Splitting("qwen35", (_words(r"\p{N}", letter=r"\p{L}\p{M}"),)),
    Splitting("tekken pixtral", (_cased_words(r"\p{N}"),), whole_words=True, adds_bos=True),
    Splitting("gpt-4o llama4", (_cased_words(r"\p{N}{1,3}", f"(?i:{_CONTRACTION})?"),)),
    Splitting("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    Splitting(
        "deepseek-llm",
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            rf"\s?[{_PUNCTUATION}]+",
            r"\s+$",
            _ASIAN,
            r"\p{N}+",
        ),
    ),
    Splitting("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]{3}")),
    Splitting("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}")),
)

# Has a case for each clause of the patterns above, so that no two of them cut it alike.
_PROBE = (
    "It's  WE'LL camelCase HTTPServer I'd've o'clock x1y 7  42 1234567 3.14 ½٣\n\n8\t\tend \r\n"
    " \n  \n(call) a/b;\n/c ?!\n\n `tick` $+<=>^~| _under e\u0301te\u0301 नमस्ते 中文とカナ 한글。 "
    "«Привет» \u00a0x \U0001f999\u200d\U0001f525 ... ----" + " " * 9 + "z   "
)


def by_name(name: str) -> Splitting:
    for splitting in _SPLITTINGS:
        if name in splitting.names.split():
            return splitting
    known = ", ".join(sorted(name for each in _SPLITTINGS for name in each.names.split()))
    raise UnsupportedError(
        f"The pre-tokenizer {name[:80]!r} is not supported; these are: {known}. "
        "Compile the model from its checkpoint, whose tokenizer.json is used as it is."
    )


def recognise(pre_tokenizer: PreTokenizer, whole_words: bool) -> str | None:
    """Return the name for a checkpoint's pre-tokenizer, if it has one.

    Checkpoints spell one rule in many ways, so it is known by what it does to a text.
    """
    words = pre_tokenizer.pre_tokenize_str(_PROBE)
    for splitting in sorted(_SPLITTINGS, key=lambda each: each.whole_words != whole_words):
        if splitting.pre_tokenizer().pre_tokenize_str(_PROBE) == words:
            return splitting.names.split()[0]
    return None
