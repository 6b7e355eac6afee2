"""The forms in which models write tool calls, and a reader for each."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fucina.llm.text.channels import Call, Event, Text, Thought, cut, json_object, leading_json

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_GEMMA_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*\})\s*", re.DOTALL)
_GEMMA_PIECE = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>'
    r'|"(?:\\.|[^"\\])*"'  # A string of JSON's is passed over whole.
    r'|(?<=[{,])(?P<key>[^][{},:"<]+)(?=:)'
    r"|(?P<null>None)",
    re.DOTALL,
)
_NARROWING = {"const", "pattern", "format", "minLength", "maxLength", "allOf", "$ref"}

GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    description: str = ""
    strict: bool = False
    """Whether its arguments are held to `parameters` even where the model need not call it."""

    def declaration(self) -> dict[str, Any]:
        """Return the tool as chat templates expect it."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": fields}


@dataclass(frozen=True)
class Form:
    name: str
    opening: str = ""
    closing: str = ""
    """Without one, the calls run to the end of the reply."""
    single: bool = False
    """Whether its templates take only one call in a message."""
    other_openings: tuple[str, ...] = ()
    """What its models also write, in place of the opening that their templates teach."""
    wordless: bool = False
    """Whether only reasoning, and no other text, may come before a call."""
    thought: Thought = Thought()  # noqa: RUF009 (it is frozen)

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening, *self.other_openings)


HERMES = Form("hermes", "<tool_call>", "</tool_call>")
QWEN_XML = Form("qwen-xml", "<tool_call>", "</tool_call>")
GRANITE = Form("granite", "<|tool_call|>", other_openings=("<tool_call>",))
LLAMA3 = Form("llama3", "<|python_tag|>", single=True)
HARMONY = Form("harmony", single=True, wordless=True)
GEMMA = Form(
    "gemma",
    "<|tool_call>",
    "<tool_call|>",
    wordless=True,
    thought=Thought("<|channel>", "<channel|>", label="thought"),
)


def form_of(template: str) -> Form | None:
    """Return the form that a chat template teaches, if it is one of these."""
    if "<|channel|>" in template:
        return HARMONY
    if GEMMA.opening in template:
        return GEMMA
    if HERMES.opening in template:
        return QWEN_XML if "<function=" in template else HERMES
    if GRANITE.opening in template:
        return GRANITE
    return LLAMA3 if "ipython" in template and "<|start_header_id|>" in template else None


def write_calls(form: Form, calls: Sequence[Call]) -> str:
    """Return calls as the model would have written them, for a template that can't."""
    objects = [json.dumps(call.in_message()["function"], ensure_ascii=False) for call in calls]
    if form is GRANITE:
        return f"{GRANITE.opening}[{', '.join(objects)}]"
    return "\n".join(f"{HERMES.opening}\n{text}\n{HERMES.closing}" for text in objects)


class CallReader:
    """Gives each call once it is whole. One that is malformed or cut off stays text."""

    def __init__(self, form: Form, tools: Sequence[Tool]) -> None:
        self._form, self._tools = form, {tool.name: tool for tool in tools}
        self._held = ""
        self._opening: str | None = None
        """What began the call that is being read: nothing, for Llama's bare JSON."""
        self._searched = 0
        self._may_be_bare = form is LLAMA3  # Llama also answers with the call's JSON alone.
        self._after_call = False

    def push(self, text: str) -> list[Event]:
        self._held += text
        if self._may_be_bare and (head := self._held.lstrip()):
            self._may_be_bare, self._opening = False, "" if head[0] == "{" else None
        events: list[Event] = []
        while True:
            read = self._read_text if self._opening is None else self._read_call
            if not read(events):
                return events

    def finish(self) -> list[Event]:
        held, self._held = self._held, ""
        if self._opening is not None:
            calls, rest = self._parse(held)
            if calls and (self._opening or all(call.name in self._tools for call in calls)):
                said = "" if self._form.closing.startswith(rest.strip()) else rest.strip()
                return [*calls, Text(said)] if said else [*calls]
            held = self._opening + held
        return [Text(held)] if held else []

    def _read_text(self, events: list[Event]) -> bool:
        """Give the text that is certain, and tell whether a call has opened after it."""
        if self._after_call:
            self._held = self._held.lstrip()
            self._after_call = not self._held
        text, marker, self._held = cut(self._held, self._form.openings, trim=True)
        if text:
            events.append(Text(text))
        if marker:
            self._opening, self._searched = marker, 0
        return bool(marker)

    def _read_call(self, events: list[Event]) -> bool:
        """Give the open call if it is whole, and tell whether it was."""
        closing = self._form.closing
        # An argument may hold the closing tag, so the call ends at the first that completes it.
        while closing and (end := self._held.find(closing, self._searched)) >= 0:
            self._searched = end + len(closing)
            calls, rest = self._parse(self._held[:end])
            if calls and not rest.strip():
                events += calls
                self._held, self._opening = self._held[self._searched :], None
                self._after_call = True
                return True
        self._searched = max(self._searched, len(self._held) - len(closing))
        return False

    def _parse(self, body: str) -> tuple[list[Call], str]:
        if self._form is QWEN_XML and (call := _xml_call(body, self._tools)):
            return [call], ""
        if self._form is GEMMA and (call := _gemma_call(body)):
            return [call], ""
        return _json_calls(body)


def _json_calls(text: str) -> tuple[list[Call], str]:
    """Return the calls that `text` begins with, alone, in a row or in a list, and the rest."""
    calls: list[Call] = []
    while True:
        try:
            value, rest = leading_json(text.lstrip(";, \n") if calls else text)
            calls += [_json_call(item) for item in (value if isinstance(value, list) else [value])]
        except ValueError:
            return calls, text
        text = rest


def _json_call(value: object) -> Call:
    if isinstance(value, dict) and isinstance(name := value.get("name"), str) and name:
        arguments = value.get("arguments", value.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json_object(arguments)
        if isinstance(arguments, dict):
            return Call(name, arguments)
    raise ValueError("not a call")


def _gemma_call(body: str) -> Call | None:
    """Its arguments are JSON, but with bare keys, and with a token on each side of a raw string."""

    def as_json(piece: re.Match[str]) -> str:
        if piece["string"] is not None:
            return json.dumps(piece["string"])
        if piece["key"]:
            return json.dumps(piece["key"].strip())
        return "null" if piece["null"] else piece[0]

    if not (call := _GEMMA_CALL.fullmatch(body)):
        return None
    arguments = json_object(_GEMMA_PIECE.sub(as_json, call[2]))
    return None if arguments is None else Call(call[1], arguments)


def _xml_call(body: str, tools: Mapping[str, Tool]) -> Call | None:
    if not (function := _FUNCTION.fullmatch(body)):
        return None
    name, inside = function[1], function[2].rstrip()
    tool = tools.get(name, Tool(name, {}))
    arguments, position = {}, 0
    while parameter := _PARAMETER.match(inside, position):
        key, position = parameter[1], parameter.end()
        arguments[key] = _xml_value(parameter[2], tool, key)
    return Call(name, arguments) if position == len(inside) else None


def _xml_value(text: str, tool: Tool, key: str) -> Any:
    """A string is written bare, so only the schema tells `1` from `"1"`."""
    if is_raw(tool, key):
        nullable = "null" in _types_of(properties_of(tool)[key])
        return None if nullable and text in ("null", "None") else text
    try:
        value, rest = leading_json(text)
    except ValueError:
        return _PYTHON_WORDS.get(text.strip(), text)
    return text if rest.strip() else value


def properties_of(tool: Tool) -> Mapping[str, Any]:
    properties = tool.parameters.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def is_raw(tool: Tool, key: str) -> bool:
    """Tell whether an argument is written as raw text, in the forms that have such.

    Raw text can be held only to a list of words. So a strict tool's narrower strings are JSON.
    """
    schema = properties_of(tool).get(key)
    if not isinstance(schema, Mapping) or "string" not in _types_of(schema):
        return False
    words = schema.get("enum", [])
    all_text = isinstance(words, list) and all(isinstance(word, str) for word in words)
    return not tool.strict or (all_text and not _is_narrowed(schema))


def _is_narrowed(schema: Mapping[str, Any]) -> bool:
    inner = _alternatives(schema)
    return bool(_NARROWING & schema.keys()) or any("enum" in s or _is_narrowed(s) for s in inner)


def _alternatives(schema: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    listed = schema.get("anyOf") or schema.get("oneOf")
    return [each for each in listed if isinstance(each, Mapping)] if type(listed) is list else []


def _types_of(schema: Mapping[str, Any]) -> set[str]:
    """Return the JSON types that a schema names, itself or in its alternatives."""
    named = schema.get("type")
    types = {str(name) for name in (named if isinstance(named, list) else [named]) if name}
    if isinstance(words := schema.get("enum"), list) and any(isinstance(w, str) for w in words):
        types.add("string")
    return types.union(*map(_types_of, _alternatives(schema)))
