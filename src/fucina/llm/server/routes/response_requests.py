"""What a request to OpenAI's /v1/responses means."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from fucina.llm.server.bodies import Body, Effort, TopLogprobs, validated
from fucina.llm.server.conversation import (
    FREE_TEXT,
    Conversation,
    Conversing,
    Function,
    OutputFormat,
    ToolName,
    earlier_call,
    text_of,
)
from fucina.llm.server.errors import invalid, unsupported
from fucina.llm.server.kept import Kept
from fucina.llm.server.routes.openai import tool_choice
from fucina.llm.text.calls import Tool
from fucina.llm.text.dialect import Message

# Codex offers OpenAI's own search with every request, so it is left out rather than refused.
_LEFT_OUT = ("web_search", "web_search_preview")
_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it. To the model, each is a function with a name of one part."""

    tool: Tool
    name: str
    namespace: str | None
    custom: bool


class _Custom(Body):
    name: ToolName
    description: str = ""
    format: dict[str, Any] = Field(default_factory=dict)

    def tool(self) -> Tool:
        grammar = self.format.get("definition")
        note = f"\nIts input follows this grammar:\n{grammar}" if grammar else ""
        return Tool(self.name, _ONE_STRING, self.description + note)


class _Namespace(Body):
    name: ToolName
    tools: list[dict[str, Any]]


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class _Call(Body):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str | None = None


class _Output(Body):
    call_id: str = ""
    output: Any


class _Reference(Body):
    id: str


class _Thought(Body):
    content: list[dict[str, Any]] = Field(default_factory=list)


class _Reasoning(Body):
    effort: Effort | None = None


class _Text(Body):
    format: OutputFormat = FREE_TEXT


class ResponseRequest(Conversing):
    input: Any
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    text: _Text = Field(default_factory=_Text)
    include: list[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] = Field(default_factory=dict)

    @property
    def scores(self) -> int | None:
        asked = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if asked else None

    @cached_property
    def offered(self) -> list[Offered]:
        return list(_offered(self.tools, "tools", None))

    def history(self, kept: Kept) -> list[Message]:
        """Return the conversation without the instructions, which no later request inherits."""
        previous = self.previous_response_id
        messages = [] if previous is None else kept.conversation(previous)
        items = self.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list):
            raise invalid("input", "It must be a string or a list of items.")
        add_items(messages, [_resolved(item, kept, f"input[{n}]") for n, item in enumerate(items)])
        return messages

    def conversation(self, history: list[Message]) -> Conversation:
        if self.truncation == "auto":
            raise unsupported("truncation", "Cutting a prompt")
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        schema = self.text.format.demanded("text.format")
        choice = tool_choice(self.tool_choice, self.parallel_tool_calls)
        return Conversation(
            [*opening, *history],
            choice.demands([offered.tool for offered in self.offered], schema),
            self.template_arguments(self.reasoning.effort),
        )

    def settings(self) -> dict[str, Any]:
        """Return the fields that a response repeats."""
        repeated = ("instructions", "previous_response_id", "store", "tool_choice", "metadata")
        sampling = ("parallel_tool_calls", "temperature", "top_p", "top_logprobs", "truncation")
        return {name: getattr(self, name) for name in repeated + sampling} | {
            "max_output_tokens": self.max_tokens,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "tools": [tool for tool in self.tools if tool.get("type") not in _LEFT_OUT],
        }


def _offered(tools: list[dict[str, Any]], where: str, namespace: str | None) -> Iterator[Offered]:
    for index, fields in enumerate(tools):
        here, kind = f"{where}[{index}]", fields.get("type")
        if kind == "namespace" and namespace is None:
            group = validated(fields, _Namespace, here)
            yield from _offered(group.tools, f"{here}.tools", group.name)
        elif kind in ("function", "custom"):
            custom = kind == "custom"
            if custom:
                tool = validated(fields, _Custom, here).tool()
            else:
                tool = validated(fields, Function, here).tool()
            shown = replace(tool, name=_flat(namespace, tool.name))
            yield Offered(shown, tool.name, namespace, custom)
        elif kind not in _LEFT_OUT:
            raise unsupported(f"{here}.type", f"The tool type {str(kind)[:64]!r}")


def _flat(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _resolved(item: object, kept: Kept, where: str) -> object:
    if isinstance(item, dict) and item.get("type") == "item_reference":
        return kept.item(validated(item, _Reference, where).id, where)
    return item


def add_items(messages: list[Message], items: Sequence[Any]) -> None:
    """Append input or output items. An assistant's reasoning, text and calls make one message."""
    turn: Message | None = None

    def assistant(anew: bool) -> Message:
        nonlocal turn
        if anew or turn is None or turn is not messages[-1]:
            messages.append(turn := {"role": "assistant", "content": ""})
        return turn

    for index, item in enumerate(items):
        where = f"input[{index}]"
        declared = item.get("type") if isinstance(item, dict) else None
        match declared or "message":
            case "message":
                message = validated(item, _Message, where)
                content = text_of(message.content, f"{where}.content")
                if message.role == "assistant":
                    assistant(anew=bool(turn and turn["content"]))["content"] = content
                else:
                    messages.append({"role": message.role, "content": content})
            case "reasoning":
                parts = validated(item, _Thought, where).content
                if thought := "".join(str(part.get("text", "")) for part in parts):
                    assistant(anew=True)["reasoning_content"] = thought
            case "function_call" | "custom_tool_call":
                call = validated(item, _Call, where)
                arguments = call.arguments if call.input is None else {"input": call.input}
                plain = earlier_call(
                    call.call_id, _flat(call.namespace, call.name), arguments, where
                )
                assistant(anew=False).setdefault("tool_calls", []).append(plain)
            case "function_call_output" | "custom_tool_call_output":
                output = validated(item, _Output, where)
                content = text_of(output.output, f"{where}.output")
                messages.append(
                    {"role": "tool", "tool_call_id": output.call_id, "content": content}
                )
            case kind:
                raise unsupported(f"{where}.type", f"The item type {str(kind)[:64]!r}")
