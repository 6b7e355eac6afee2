"""Anthropic's /v1/messages."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from fucina.llm.server.answers import Answer, Writer, event
from fucina.llm.server.bodies import Body, Effort, validated
from fucina.llm.server.conversation import (
    FREE_TEXT,
    Conversation,
    Conversing,
    Function,
    OutputFormat,
    ToolChoice,
    ToolName,
    earlier_call,
    part_text,
    text_of,
)
from fucina.llm.server.errors import ApiError, invalid, json_response
from fucina.llm.server.jobs import Choice, Job, new_id
from fucina.llm.server.resident import Resident
from fucina.llm.server.service import Service, service_of
from fucina.llm.text.channels import Call, Event, Reasoning, joined
from fucina.llm.text.dialect import Message

router = APIRouter()

# Claude Code opens its system prompt with a line for Anthropic's accounts. That line changes with
# every request, so no prefix would ever be reused.
_BILLING = "x-anthropic-billing-header:"
_COUNTED_PART = 2**19  # characters


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Any


class _Thinking(Body):
    thinking: str


class _ToolUse(Body):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Body):
    tool_use_id: str
    content: Any = ""
    is_error: bool = False


class _Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: dict[str, Any] = Field(validation_alias="input_schema")


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def plain(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        mode = "required" if self.type == "any" else self.type
        return ToolChoice(mode, None, not self.disable_parallel_tool_use)


class _ThinkingConfig(Body):
    type: str = "disabled"


class _OutputConfig(Body):
    effort: Effort = "medium"
    format: OutputFormat | None = None


class MessagesRequest(Conversing):
    messages: list[_Message]
    system: Any = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig = Field(default_factory=_ThinkingConfig)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: OutputFormat = FREE_TEXT

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def conversation(self) -> Conversation:
        messages: list[Message] = []
        for index, message in enumerate(self.messages):
            messages += _plain(message, f"messages[{index}].content")
        if not messages:
            raise invalid("messages", "There must be at least one.")
        prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if prefilled and not messages[-1]["content"]:
            messages, prefilled = messages[:-1], False
        if system := without_billing(text_of(self.system, "system")):
            messages.insert(0, {"role": "system", "content": system})
        wanted = self.output_config.format or self.output_format
        schema = wanted.demanded("output_config.format")
        return Conversation(
            messages,
            self.tool_choice.plain().demands([tool.tool() for tool in self.tools], schema),
            self.template_arguments(self.output_config.effort if self.thinks else "none"),
            prefilled,
        )


def without_billing(system: str) -> str:
    return system.partition("\n")[2] if system.startswith(_BILLING) else system


def error_event(error: ApiError) -> str:
    return event("error", error=error.for_anthropic()["error"])


def _plain(message: _Message, where: str) -> list[Message]:
    """Tool results become messages of their own, before the rest."""
    if not isinstance(message.content, list):
        return [{"role": message.role, "content": text_of(message.content, where)}]
    results, texts = [], []
    plain: Message = {"role": message.role}
    for index, block in enumerate(message.content):
        here = f"{where}[{index}]"
        match message.role, block.get("type") if isinstance(block, dict) else None:
            case "user", "tool_result":
                result = validated(block, _ToolResult, here)
                content = "Error: " * result.is_error + _text(result.content, f"{here}.content")
                results.append(
                    {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
                )
            case "assistant", "tool_use":
                use = validated(block, _ToolUse, here)
                call = earlier_call(use.id, use.name, use.input, here)
                plain.setdefault("tool_calls", []).append(call)
            case "assistant", "thinking":
                plain["reasoning_content"] = validated(block, _Thinking, here).thinking
            case "assistant", "redacted_thinking":
                pass
            case _:
                texts.append(_block_text(block, here))
    plain["content"] = "\n".join(texts)
    return results if results and not texts else [*results, plain]


def _text(content: object, where: str) -> str:
    if not isinstance(content, list):
        return text_of(content, where)
    return "\n".join(_block_text(block, f"{where}[{n}]") for n, block in enumerate(content))


def _block_text(block: object, where: str) -> str:
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
    return part_text(block, where)


@router.post("/v1/messages")
async def messages(request: Request) -> Response:
    service = service_of(request)
    received = await service.receive(request, MessagesRequest)
    body = received.body
    job = await service.converse(received, await received.run(body.conversation))
    return Answer(MessageWriter(job, body.thinks), body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    service = service_of(request)
    received = await service.receive(request, MessagesRequest)
    conversation = await received.run(received.body.conversation)
    async with service.using(received.body.model) as resident:
        count = await received.run(_count, service, resident, conversation)
    return json_response({"input_tokens": count})


def _count(service: Service, resident: Resident, conversation: Conversation) -> int:
    """Encoding takes 100 times a text's size in memory, so a vast one is counted in parts."""
    text, tokenizer = service.render(resident, conversation), resident.runtime.tokenizer
    starts = range(0, len(text), _COUNTED_PART)
    return sum(len(tokenizer.encode(text[start : start + _COUNTED_PART])) for start in starts)


class MessageWriter(Writer):
    """Reasoning is left out unless it was asked for, since clients then expect text first."""

    keep_alive = event("ping")

    def __init__(self, job: Job, thinks: bool) -> None:
        super().__init__(job)
        self._id, self._thinks = new_id("msg_"), thinks
        self._blocks = 0
        self._open: str | None = None

    def open(self) -> str:
        usage = {"input_tokens": len(self.job.replies[0].prompt), "output_tokens": 0}
        undecided = dict.fromkeys(("stop_reason", "stop_sequence"))
        message = self._head() | undecided | {"content": [], "usage": usage}
        return event("message_start", message=message)

    def write(self, choice: Choice, events: list[Event]) -> str:
        text = ""
        for item in events:
            if isinstance(item, Call):
                text += self._begin(_block(item) | {"input": {}})
                text += self._delta(type="input_json_delta", partial_json=item.arguments_text)
            elif not isinstance(item, Reasoning):
                if self._open != "text":
                    text += self._begin(_block(item) | {"text": ""})
                text += self._delta(type="text_delta", text=item.text)
            elif self._thinks:
                if self._open != "thinking":
                    text += self._begin(_block(item) | {"thinking": ""})
                text += self._delta(type="thinking_delta", thinking=item.text)
        return text

    def close(self) -> str:
        ending = event("message_delta", delta=self._stop(), usage=self._usage())
        return self._end() + ending + event("message_stop")

    def fail(self, error: ApiError) -> str:
        return error_event(error)

    def whole(self) -> dict[str, Any]:
        events = self.job.choices[0].read()
        shown = [item for item in events if self._thinks or not isinstance(item, Reasoning)]
        content = [_block(item) for item in joined(shown)]
        return self._head() | {"content": content, **self._stop(), "usage": self._usage()}

    def _head(self) -> dict[str, Any]:
        return {"id": self._id, "type": "message", "role": "assistant", "model": self.job.model}

    def _begin(self, block: dict[str, Any]) -> str:
        ending = self._end()
        self._open, self._blocks = block["type"], self._blocks + 1
        return ending + event("content_block_start", index=self._blocks - 1, content_block=block)

    def _delta(self, **delta: str) -> str:
        return event("content_block_delta", index=self._blocks - 1, delta=delta)

    def _end(self) -> str:
        was_open, self._open = self._open, None
        return event("content_block_stop", index=self._blocks - 1) if was_open else ""

    def _stop(self) -> dict[str, Any]:
        choice, reply = self.job.choices[0], self.job.replies[0]
        if choice.finish_reason == "length":
            full = len(reply.prompt) + len(reply.token_ids) >= self.job.resident.runtime.context
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif choice.calls:
            reason = "tool_use"
        else:
            reason = "end_turn" if reply.stop_string is None else "stop_sequence"
        sequence = reply.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> dict[str, int]:
        usage = self.job.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        }


def _block(item: Event) -> dict[str, Any]:
    if isinstance(item, Call):
        return {"type": "tool_use", "id": item.id, "name": item.name, "input": item.arguments}
    if isinstance(item, Reasoning):
        return {"type": "thinking", "thinking": item.text, "signature": ""}
    return {"type": "text", "text": item.text}
