"""Run a chat template, which is a stranger's code, in a sandbox with bounded work."""

import json
from collections.abc import Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fucina.errors import FormatError, InputError

MAX_TEMPLATE_CHARACTERS = 1_000_000
MAX_PROMPT_CHARACTERS = 64_000_000
MAX_STEPS = 10_000_000
"""Turns of loops in one rendering. A call counts as ten."""

_steps: ContextVar[int] = ContextVar("steps")


def render(source: str, variables: Mapping[str, Any]) -> str:
    template = _compile(source)
    _steps.set(0)
    parts, length = [], 0
    try:
        for part in template.generate(variables):
            parts.append(part)
            length += len(part)
            _check_length(length)
    except Exception as error:  # A template can raise whatever Python's operators can.
        reason = _printable(error)
        raise InputError(f"The chat template failed on these messages: {reason}") from error
    return "".join(parts)


def check(source: str) -> None:
    """Refuse a template that is not valid Jinja."""
    _compile(source)


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise FormatError(
            f"The chat template has {len(source):,} characters; "
            f"the limit is {MAX_TEMPLATE_CHARACTERS:,}."
        )
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters.update(tojson=_to_json, metered=_metered)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
    try:
        tree = sandbox.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "metered", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(sandbox)
        return sandbox.from_string(tree)
    except Exception as error:  # Jinja's syntax errors, and Python's on the code made from it.
        place = f" at line {line}" if (line := getattr(error, "lineno", None)) else ""
        raise FormatError(
            f"The chat template is not valid Jinja{place}: {_printable(error)}"
        ) from error


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _spend((int(right) * int(left).bit_length() // 64) ** 2)  # Products of words.
        for repeated, count in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(count, int):
                _check_length(len(repeated) * count)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend(10)
        return super().call(context, function, *args, **kwargs)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is a plain block."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _spend(steps: int) -> None:
    _steps.set(_steps.get() + steps)
    if _steps.get() > MAX_STEPS:
        raise SecurityError(f"it takes more than {MAX_STEPS:,} steps")


def _check_length(length: int) -> None:
    if length > MAX_PROMPT_CHARACTERS:
        raise SecurityError(f"it makes more than {MAX_PROMPT_CHARACTERS:,} characters")


def _metered(items: Any) -> list[Any]:
    listed = list(items)
    _spend(len(listed))
    return listed


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's filter, keep the order of keys and leave HTML's characters alone."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _printable(error: Exception) -> str:
    """A template chooses this text, so it may hold terminal escapes."""
    text = str(error)[:500] or type(error).__name__
    return "".join(character if character.isprintable() else " " for character in text)
