"""A conversation in no API's terms, and the pieces that each API's request is read with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from fucina.llm.server.bodies import Body, Effort, Sampled
from fucina.llm.server.errors import invalid, unsupported
from fucina.llm.text.calls import Tool
from fucina.llm.text.channels import Call, json_object
from fucina.llm.text.dialect import Message
from fucina.llm.text.grammar import Demands

MAX_TOOLS = 1024

ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_RESERVED = ("messages", "tools", "add_generation_prompt")


@dataclass
class Conversation:
    messages: list[Message]
    demands: Demands = field(default_factory=Demands)
    arguments: dict[str, Any] = field(default_factory=dict)
    continued: bool = False

    def __post_init__(self) -> None:
        if not self.messages:
            raise invalid("messages", "There must be at least one.")
        if self.continued and self.demands.binding:
            raise unsupported("messages", "A schema or forced tool for a message already begun")
        names: dict[object, object] = {}
        for message in self.messages:  # Some templates name the tool beside its result.
            for call in message.get("tool_calls", ()):
                names[call.get("id")] = call.get("function", call).get("name")
            if message["role"] == "tool" and (name := names.get(message.get("tool_call_id"))):
                message["name"] = name


class Conversing(Sampled):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def template_arguments(self, effort: Effort | None) -> dict[str, Any]:
        for name in _RESERVED:
            if name in self.chat_template_kwargs:
                raise invalid(f"chat_template_kwargs.{name}", "The request itself sets this.")
        if effort is None:
            return self.chat_template_kwargs
        return {
            "reasoning_effort": _TEMPLATE_EFFORTS.get(effort, effort),
            **dict.fromkeys(("enable_thinking", "thinking"), effort != "none"),
            **self.chat_template_kwargs,
        }


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        schema = self.parameters or {"type": "object", "properties": {}}
        if schema.get("type", "object") != "object":
            raise invalid("tools", f"The parameters of {self.name} must be of the type object.")
        return Tool(self.name, schema, self.description, self.strict)


class OutputFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    given: dict[str, Any] | None = Field(None, alias="schema")
    json_schema: dict[str, Any] = Field(default_factory=dict)

    def demanded(self, where: str) -> dict[str, Any] | None:
        schema = self.json_schema.get("schema", self.given)
        if self.type == "json_schema" and not isinstance(schema, dict):
            raise invalid(where, "It needs a schema, which is an object.")
        if self.type == "text":
            return None
        return schema if isinstance(schema, dict) else {"type": "object"}


FREE_TEXT = OutputFormat.model_validate({"type": "text"})


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # or "none" or "required"
    names: Sequence[object] | None = None
    """The only tools that may be called."""
    parallel: bool = True

    def demands(self, tools: Sequence[Tool], schema: dict[str, Any] | None) -> Demands:
        """The model is shown only the tools that it may call."""
        known = [tool.name for tool in tools]
        if len(set(known)) < len(known) or len(known) > MAX_TOOLS:
            raise invalid("tools", f"There may be {MAX_TOOLS:,}, each with a name of its own.")
        for name in self.names or ():
            if name not in known:
                raise invalid("tool_choice", f"There is no tool named {str(name)[:128]!r}.")
        if self.mode == "none":
            return Demands(schema)
        allowed = [tool for tool in tools if self.names is None or tool.name in self.names]
        if self.mode == "required" and not allowed:
            raise invalid("tool_choice", "It requires a call, but there are no tools.")
        return Demands(schema, allowed, self.mode == "required", self.parallel)


def text_of(content: object, where: str) -> str:
    """Return content that is a string, a list of text parts, or absent."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise invalid(where, "It must be a string or a list of parts.")
    return "\n".join(part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise invalid(where, "A part is an object with a type.")
    if kind not in _TEXT_PARTS:
        raise unsupported(where, f"The model reads only text, so {kind[:64]!r}")
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise invalid(where, f"Its {_TEXT_PARTS[kind]} must be a string.")
    return text


def earlier_call(call_id: str, name: str, arguments: object, where: str) -> dict[str, Any]:
    """Return a call as templates take it."""
    if isinstance(arguments, str):
        arguments = json_object(arguments) if arguments.strip() else {}
    if not isinstance(arguments, dict):
        raise invalid(where, "A call's arguments must be a JSON object.")
    return Call(name, arguments, call_id).in_message()
