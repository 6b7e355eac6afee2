"""Write the grammar, in llguidance's Lark, of a reply that must be JSON or must call a tool."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fucina.errors import InputError
from fucina.llm.text.calls import (
    GEMMA,
    GEMMA_QUOTE,
    GRANITE,
    HARMONY,
    LLAMA3,
    QWEN_XML,
    Form,
    Tool,
    is_raw,
    properties_of,
)

MAX_REFERENCE_DEPTH = 2000

# Without forcing, llguidance never tokenises, and so needs no more than each token's bytes.
_PREAMBLE = ('%llguidance {"no_forcing": true}', "TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,4}/")
# Small models loop on white space where they may, so they get one space at most.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True)
class Demands:
    """What a reply may be: text that fits `schema`, or calls of `tools`."""

    schema: Mapping[str, Any] | None = None
    tools: Sequence[Tool] = ()
    must_call: bool = False
    parallel: bool = True

    @property
    def binding(self) -> bool:
        return self.schema is not None or self.must_call or any(t.strict for t in self.tools)


class Grammar:
    """The rules for one reply. `controls` gives the id of each control token, by its text."""

    def __init__(self, demands: Demands, form: Form, controls: Mapping[str, int]) -> None:
        self._demands, self._form, self._controls = demands, form, controls
        self._rules: list[str] = []

    def write(self, thinks: bool, opened: bool) -> str:
        """Reasoning is left free, if the model `thinks` or the prompt has `opened` a block."""
        start = self._harmony() if self._form is HARMONY else f"({self._answer()})"
        if opened or thinks:
            marks = self._form.thought
            reasoning = f"{self._through(marks.closing)} GAP?"
            if not opened:
                label = _quoted(marks.label) if marks.label else ""
                reasoning = f"({self._mark(marks.opening)} {label} {reasoning})?"
            start = f"{reasoning} {start}"
        return "\n".join([*_PREAMBLE, f"start: {start}", *self._rules])

    def _answer(self) -> str:
        demands, form = self._demands, self._form
        text = "TEXT" if demands.schema is None else self._json(demands.schema, strict=True)
        if not demands.tools:
            return text
        one, opening = self._rule(" | ".join(map(self._call, demands.tools))), form.opening
        if form is GRANITE:
            more = f'(", " {one})*' if demands.parallel else ""
            calls = f'"[" {one} {more} "]"'
        elif form is LLAMA3:
            if demands.schema is None and not demands.must_call:
                text = r"/[^{\s](?s:.*)/"
            calls = f"{self._mark(opening)}? {one}"
            return calls if demands.must_call else f"{text} | {calls}"
        else:
            gap = "" if form is GEMMA else _quoted("\n")
            calls = f"{gap} {one} {gap} {self._mark(form.closing)}"
            calls += f" ({gap} {self._mark(opening)} {calls})*" if demands.parallel else ""
        if demands.must_call:
            return f"{self._mark(opening)} {calls}"
        lead = self._through if demands.schema is None else self._mark
        return f"{text} | ({' | '.join(map(lead, form.openings))}) {calls}"

    def _harmony(self) -> str:
        demands, channel, body = self._demands, self._mark("<|channel|>"), self._mark("<|message|>")
        typed = f'(" " {self._mark("<|constrain|>")}? "json")? {body}'
        ends = [
            f"{channel} {_quoted(f'commentary to=functions.{tool.name}')} {typed} "
            + self._arguments(tool)
            for tool in demands.tools
        ]
        if not demands.must_call:
            text = "TEXT" if demands.schema is None else self._json(demands.schema, strict=True)
            ends.append(f'{channel} "final" {typed} {text}')
        again = f'{self._through("<|end|>")} {self._mark("<|start|>")} "assistant"'
        return f'({channel} "analysis" {body} {again})? ({" | ".join(ends)})'

    def _call(self, tool: Tool) -> str:
        if self._form is QWEN_XML:
            return self._xml_call(tool)
        if self._form is GEMMA:
            return self._gemma_call(tool)
        field = "parameters" if self._form is LLAMA3 else "arguments"
        head = _quoted(f'{{"name": {_quoted(tool.name)}, "{field}": ')
        return f'{head} {self._arguments(tool)} "}}"'

    def _xml_call(self, tool: Tool) -> str:
        parts, closing = [_quoted(f"<function={tool.name}>\n")], "\n</parameter>\n"
        for key in properties_of(tool):
            if is_raw(tool, key):
                value = self._raw(tool, key, closing)
            else:
                value = f"{self._value(tool, key)} {_quoted(closing)}"
            head = _quoted(f"<parameter={key}>\n")
            parts.append(f"({head} {value}){_optional(tool, key)}")
        return " ".join([*parts, _quoted("</function>")])

    def _gemma_call(self, tool: Tool) -> str:
        """Arguments come in the order of their names, and the first required one has no comma."""
        rules, before = [], []
        after: list[str] = []
        for key in sorted(properties_of(tool), key=str.lower):
            rules.append(rule := self._gemma_argument(tool, key))
            if after:
                after.append(f'("," {rule}){_optional(tool, key)}')
            elif _optional(tool, key):
                before.append(f'({rule} ",")?')
            else:
                after.append(rule)
        listed = " ".join(before + after)
        if rules and not after:  # With none required, any may be the last.
            listed = f"({listed} ({' | '.join(rules)}))?"
        return f'{_quoted(f"call:{tool.name}{{")} {listed} "}}"'

    def _gemma_argument(self, tool: Tool, key: str) -> str:
        if is_raw(tool, key):
            value = f"{self._mark(GEMMA_QUOTE)} {self._raw(tool, key, GEMMA_QUOTE)}"
        else:
            value = self._value(tool, key)
        name = key if re.fullmatch(r"[\w.-]+", key) else _quoted(key)
        return self._rule(f"{_quoted(f'{name}:')} {value}")

    def _raw(self, tool: Tool, key: str, closing: str) -> str:
        """An argument as raw text, up to and with `closing`."""
        words = properties_of(tool)[key].get("enum")
        if not (words and isinstance(words, list)):
            return self._through(closing)
        return f"({' | '.join(_quoted(str(word)) for word in words)}) {self._mark(closing)}"

    def _value(self, tool: Tool, key: str) -> str:
        """An argument as JSON."""
        schema = properties_of(tool)[key]
        shared = {k: v for k, v in tool.parameters.items() if k in ("$defs", "definitions")}
        return self._json(shared | schema if isinstance(schema, dict) else {}, tool.strict)

    def _arguments(self, tool: Tool) -> str:
        return self._json({"type": "object", **tool.parameters}, tool.strict)

    def _json(self, schema: Mapping[str, Any], strict: bool) -> str:
        """A keyword that can't be enforced is an error if `strict`, and is passed over if not."""
        _check_references(schema)
        options = {**_LAYOUT, "lenient": not strict, "coerce_one_of": not strict}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def _mark(self, text: str) -> str:
        return f"<[{self._controls[text]}]>" if text in self._controls else _quoted(text)

    def _through(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        if marker in self._controls:
            return f"TEXT {self._mark(marker)}"
        return self._rule(f"TEXT {_quoted(marker)}", "[lazy]")

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _optional(tool: Tool, key: str) -> str:
    required = tool.parameters.get("required")
    return "" if isinstance(required, list) and key in required else "?"


def _check_references(schema: Mapping[str, Any]) -> None:
    """llguidance follows `$ref` by recursion, and a long chain would overflow its stack.

    A chain passes each target once, so it is no deeper than the references' depths together.
    """
    depths: dict[tuple[int, str], int] = {}
    waiting: list[tuple[object, int, int]] = [(schema, 1, 0)]
    while waiting:
        value, depth, scope = waiting.pop()
        if isinstance(value, Mapping):
            if any(isinstance(value.get(key), str) for key in ("$id", "id")):
                scope = id(value)
            if isinstance(target := value.get("$ref"), str):
                name = scope, target  # Under another `$id`, the same words name another target.
                depths[name] = max(depth, depths.get(name, 0))
            value = list(value.values())
        if isinstance(value, list):
            waiting += [(item, depth + 1, scope) for item in value]
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        raise InputError(
            "The schema has too many different $refs: their depths may add up to "
            f"{MAX_REFERENCE_DEPTH:,}."
        )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
