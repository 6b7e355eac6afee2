"""A user's rules, `PATTERN=TYPE`, which overrule every other choice of format."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fucina.errors import InputError
from fucina.llm.formats import BF16, F16, F32, Format
from fucina.llm.quantiser import SEARCHED

Rules = str | Iterable[str] | Mapping[str, str]
_TYPES = {format.name: format for format in (F32, F16, BF16, *SEARCHED)}
_LONGEST_PATTERN = 256
_HEAD, _EMBEDDINGS = "output.weight", "token_embd.weight"


@dataclass(frozen=True)
class Rule:
    pattern: str
    format: Format

    def matches(self, names: Collection[str]) -> list[str]:
        """Return the names that the pattern spells in full, or else those that hold it.

        Those that hold it between dots come first, so that `blk.1` leaves `blk.10` alone.
        """
        tied = _HEAD not in names and _EMBEDDINGS in names
        if tied and self.pattern in (_HEAD, "output"):
            return [_EMBEDDINGS]
        for form in (".{}.", ".{}.weight.", "*.{}.*", "*{}*"):
            pattern = form.format(self.pattern)
            if found := [name for name in names if fnmatchcase(f".{name}.", pattern)]:
                return found
        raise InputError(
            f"The rule {self.pattern!r} fits none of the matrices that can be quantised, such as "
            f"{', '.join(list(names)[:3])}. A pattern is part of a name, with *, ? and [0-9] as "
            "wildcards; --dry-run lists the names."
        )


def parse_rules(rules: Rules | None) -> tuple[Rule, ...]:
    if rules is None:
        return ()
    if isinstance(rules, Mapping):
        rules = [f"{pattern}={name}" for pattern, name in rules.items()]
    if isinstance(rules, str) or not isinstance(rules, Iterable):
        return (_parse(rules),)
    return tuple(map(_parse, rules))


def _parse(rule: object) -> Rule:
    pattern, _, name = (part.strip() for part in str(rule).rpartition("="))
    if not isinstance(rule, str) or not 0 < len(pattern) <= _LONGEST_PATTERN:
        raise InputError(
            f"A rule is PATTERN=TYPE, such as 'blk.0.*=Q8_0', with a pattern of at most "
            f"{_LONGEST_PATTERN} characters, not {reprlib.repr(rule)}."
        )
    if name.upper() not in _TYPES:
        raise InputError(
            f"{reprlib.repr(name)} is not the type of a tensor. Choose from {', '.join(_TYPES)}."
        )
    return Rule(pattern, _TYPES[name.upper()])
