"""Split a streamed reply into reasoning, text and tool calls. Any chunking gives the same parse."""

import json
import os
import re
from collections.abc import Iterable, Sequence, ValuesView
from dataclasses import dataclass, field
from typing import Any, Protocol

_MAX_NESTING = 48  # A call must fit in a later message, inside that one's limit.
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")


@dataclass(frozen=True)
class Thought:
    """The marks around a model's reasoning. A `label` follows the opening one."""

    opening: str = "<think>"
    closing: str = "</think>"
    label: str = ""

    @property
    def head(self) -> str:
        return self.opening + self.label


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{os.urandom(12).hex()}", compare=False)

    @property
    def arguments_text(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)

    def in_message(self) -> dict[str, Any]:
        """Return the call as chat templates take it."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


Event = Text | Reasoning | Call


class Reader(Protocol):
    def push(self, text: str) -> list[Event]:
        """Take the next piece of the reply, and return what is now certain."""

    def finish(self) -> list[Event]:
        """Return what was held back."""


class PlainReader:
    def push(self, text: str) -> list[Event]:
        return [Text(text)] if text else []

    def finish(self) -> list[Event]:
        return []


class ThinkReader:
    """Reads a block of reasoning at the start of a reply, and hands the rest to `answer`.

    `opened` says that the prompt has begun the block. White space beside the tags is dropped.
    """

    def __init__(self, answer: Reader, marks: Thought, opened: bool) -> None:
        self._answer, self._marks, self._held = answer, marks, ""
        self._state = "reasoning" if opened else "start"
        self._trimming = opened

    def push(self, text: str) -> list[Event]:
        if self._state == "answer" and not self._trimming:
            return self._answer.push(text)
        text, self._held = self._held + text, ""
        if self._state == "start":
            start, head = text.lstrip(), self._marks.head
            if start.startswith(head):
                self._state, self._trimming, text = "reasoning", True, start[len(head) :]
            elif head.startswith(start):
                self._held = text
                return []
            else:
                self._state = "answer"
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        if self._state == "answer":
            return self._answer.push(text)
        thought, marker, rest = cut(text, (self._marks.closing,), trim=True)
        events: list[Event] = [Reasoning(thought)] if thought else []
        if not marker:
            self._held = rest
            return events
        self._state, self._trimming = "answer", True
        return events + self.push(rest)

    def finish(self) -> list[Event]:
        held, self._held = self._held, ""
        if self._state == "reasoning":
            return [Reasoning(held.rstrip())] if held.strip() else []
        return self._answer.push(held) + self._answer.finish()


class HarmonyReader:
    """Reads gpt-oss's messages: a header that names a channel or a tool, and then a body.

    `opened` says that the prompt has begun the body of the final answer.
    """

    def __init__(self, opened: bool) -> None:
        self._header: str | None = "final" if opened else None
        self._held = ""
        self._arguments: list[str] = []

    def push(self, text: str) -> list[Event]:
        text = self._held + text
        events: list[Event] = []
        while True:
            if self._header is None:
                header, marker, text = text.partition("<|message|>")
                if not marker:
                    self._held = header
                    return events
                self._header = header
            body, marker, text = cut(text, _HARMONY_ENDS, trim=False)
            events += self._body(body, ended=bool(marker))
            if not marker:
                self._held = text
                return events
            self._header = None

    def finish(self) -> list[Event]:
        held, self._held = self._held, ""
        if self._header is not None:
            return self._body(held, ended=True)
        return [Text(held)] if held and "<|" not in held else []  # It never wrote a header.

    def _body(self, text: str, ended: bool) -> list[Event]:
        header = self._header or ""
        if recipient := _RECIPIENT.search(header):
            self._arguments.append(text)
            if not ended:
                return []
            text, self._arguments = "".join(self._arguments), []
            if (arguments := json_object(text)) is not None:
                return [Call(recipient[1], arguments)]
        if not text:
            return []
        return [Reasoning(text) if "analysis" in header else Text(text)]


def joined(events: Iterable[Event]) -> list[Event]:
    """Return the events, with neighbours in the same channel made one."""
    whole: list[Event] = []
    for event in events:
        last = whole[-1] if whole else None
        if isinstance(event, Text | Reasoning) and isinstance(last, type(event)):
            whole[-1] = type(event)(last.text + event.text)
        else:
            whole.append(event)
    return whole


def cut(text: str, markers: Sequence[str], trim: bool) -> tuple[str, str, str]:
    """Partition `text` at its first marker. Without one, the third part is what may yet begin one.

    `trim` makes white space before a marker a part of it.
    """
    found = [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]
    if found:
        start, marker = min(found)
        return text[:start].rstrip() if trim else text[:start], marker, text[start + len(marker) :]
    safe = text[: min(start_of_unfinished(marker, text) for marker in markers)]
    safe = safe.rstrip() if trim else safe
    return safe, "", text[len(safe) :]


def start_of_unfinished(marker: str, text: str) -> int:
    """Return where the longest end of `text` that begins `marker` starts, or its length."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


def leading_json(text: str) -> tuple[Any, str]:
    """Return the JSON value that `text` begins with, and the rest. Raise ValueError if none."""
    text = text.lstrip()
    try:
        # Models write real line ends inside strings, which only `strict` minds.
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("nested too deeply") from None
    level = [value]
    for _ in range(_MAX_NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner if isinstance(items, list | ValuesView) for item in items]
    if level:
        raise ValueError("nested too deeply")
    return value, text[end:]


def json_object(text: str) -> dict[str, Any] | None:
    """Return the object that is the whole of `text`, if it is one."""
    try:
        value, rest = leading_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) and not rest.strip() else None
