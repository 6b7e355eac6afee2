"""Gives WGSL what it lacks: `#include`, `#if`, `#unroll` and `#view`. There are no macros."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from fucina.errors import DeviceError

_DIRECTIVE = re.compile(r"\s*#\s*(\w*)\s*(.*)")
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_CONSTANT = re.compile(r"\s*const\s+(\w+)(?:\s*:\s*\w+)?\s*=([^;]+);")
_LOOP = re.compile(
    r"\s*for \(var (?P<name>\w+) = (?P<start>[^;]+); (?P=name) < (?P<stop>[^;]+); "
    r"(?P=name)(?:\+\+| \+= (?P<step>[^{]+))\) \{(?P<rest>.*)"
)
_VIEW = re.compile(r"(\w+)\s*:\s*([^=]+?)(?:\s*=\s*(\w+))?")
_FUNCTIONS = {"min": min, "max": max, "u32": int, "i32": int}
_SYNTAX = (ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Name)
_OPERATORS = (ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.Load, ast.Constant)
_MOST_REPEATS = 1024


class Line(NamedTuple):
    text: str
    origin: str = "generated"


class View(NamedTuple):
    """An operand, seen as an array of a WGSL type."""

    operand: str
    element: str


@dataclass
class _Branch:
    active: bool
    settled: bool
    """Whether no later arm can be taken."""


class _Loop(NamedTuple):
    first_line: int
    depth: int
    openings: list[str]


class Preprocessor:
    """`numbers` are known to conditions and loops, and `words` replace their names in the text."""

    def __init__(self, numbers: Mapping[str, float], words: Mapping[str, str]) -> None:
        self.lines: list[Line] = []
        self.views: dict[str, View] = {}
        self._numbers, self._words = dict(numbers), words
        self._included: set[Path] = set()
        self._loops: list[_Loop] = []
        self._depth = 0
        self._unrolls_next = False

    def add(self, path: Path, text: str | None = None) -> None:
        """Append a file, or text that stands in for it."""
        self._included.add(path.resolve())
        name, number = path.name, 0
        branches: list[_Branch] = []
        for raw in (_read(path) if text is None else text).splitlines():
            number += 1
            line = self._substituted(raw.partition("//")[0].rstrip())
            active = all(branch.active for branch in branches)
            try:
                if not (directive := _DIRECTIVE.match(line)):
                    if active and line:
                        self._emit(Line(line, f"{name}:{number}"))
                elif directive[1] in ("if", "elif", "else", "endif"):
                    self._branch(branches, active, *directive.groups())
                elif directive[1] == "line":
                    first, _, quoted = directive[2].partition(" ")
                    name, number = quoted.strip('"'), int(first) - 1
                elif active:
                    self._obey(path, *directive.groups())
            except ValueError as error:
                raise DeviceError(f"{name}:{number}: {error}") from None
        if branches:
            raise DeviceError(f"{name}: an #if has no #endif")

    def _substituted(self, line: str) -> str:
        if not self._words or "#include" in line:
            return line
        return _NAME.sub(lambda name: self._words.get(name[0], name[0]), line)

    def _branch(self, branches: list[_Branch], active: bool, word: str, condition: str) -> None:
        if word == "if":
            branches.append(_Branch(active=False, settled=not active))
        elif not branches:
            raise ValueError(f"#{word} has no #if")
        if word == "endif":
            branches.pop()
            return
        branch = branches[-1]
        branch.active = not branch.settled and (word == "else" or bool(self.value(condition, 0)))
        branch.settled |= branch.active

    def _obey(self, path: Path, word: str, argument: str) -> None:
        if word == "include":
            included = path.parent / argument.strip('"')
            if not included.is_file():
                raise ValueError(f"there is no file {argument} to include")
            if included.resolve() not in self._included:
                self.add(included)
        elif word == "unroll":
            self._unrolls_next = True
        elif word == "view" and (view := _VIEW.fullmatch(argument)):
            self.views[view[1]] = View(view[3] or view[1], view[2])
        else:
            raise ValueError(f"cannot read the directive #{word} {argument}")

    def _emit(self, line: Line) -> None:
        if constant := _CONSTANT.match(line.text):
            self._numbers.pop(constant[1], None)
            with suppress(ValueError):
                self._numbers[constant[1]] = self.value(constant[2])
        depth = self._depth
        self._depth += line.text.count("{") - line.text.count("}")
        if self._unrolls_next:
            self._unrolls_next = False
            if not (loop := _LOOP.match(line.text)):
                raise ValueError("#unroll comes before `for (var i = A; i < B; i++) {`")
            self._loops.append(_Loop(len(self.lines), depth, self._openings(loop)))
            line = line._replace(text=loop["rest"])
        self.lines.append(line)
        if self._loops and self._loops[-1].depth == self._depth:
            first, _, openings = self._loops.pop()
            head, *body = self.lines[first:]
            self.lines[first:] = [
                each for text in openings for each in (head._replace(text=text + head.text), *body)
            ]

    def _openings(self, loop: re.Match[str]) -> list[str]:
        """Return what stands for the loop's head in each copy of its body."""
        start, stop, step = (int(self.value(loop[k] or "1")) for k in ("start", "stop", "step"))
        if step < 1 or stop - start > step * _MOST_REPEATS:
            raise ValueError(f"#unroll repeats a body up to {_MOST_REPEATS} times")
        distances = range(0, stop - start, step)
        return [f"{{ let {loop['name']} = ({loop['start']}) + {d};" for d in distances]

    def value(self, expression: str, unknown: int | None = None) -> float:
        """Evaluate an expression of integers. `unknown` is the value of names that have none."""
        code = _compiled(expression)
        names = {name: self._numbers.get(name, unknown) for name in code.co_names} | _FUNCTIONS
        if missing := [name for name, value in names.items() if value is None]:
            raise ValueError(f"{missing[0]} is no constant")
        try:
            value: float = eval(code, {"__builtins__": {}}, names)
        except (ArithmeticError, TypeError) as error:
            raise ValueError(f"cannot evaluate {expression.strip()}: {error}") from None
        return value


@cache
def _compiled(expression: str) -> CodeType:
    """Translate WGSL's operators to Python's. Nothing but arithmetic and logic gets through."""
    text = re.sub(r"\b(\d+|0x[\da-fA-F]+)[ui]\b", r"\1", expression)
    for theirs, ours in (("&&", " and "), (r"\|\|", " or "), ("!(?!=)", " not "), ("/", "//")):
        text = re.sub(theirs, ours, text)
    text = re.sub(r"\b(true|false)\b", lambda word: word[0].title(), text)
    with suppress(SyntaxError):
        if "." not in text and "**" not in text:
            tree = ast.parse(text.strip(), mode="eval")
            if all(isinstance(node, _SYNTAX + _OPERATORS) for node in ast.walk(tree)):
                return compile(tree, "<wgsl>", "eval")
    raise ValueError(f"{expression.strip()!r} is no expression of integers")


@cache
def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")
