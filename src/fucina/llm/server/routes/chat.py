"""OpenAI's /v1/chat/completions."""

import json
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from fucina.llm.server.answers import Answer
from fucina.llm.server.bodies import Body, Choices, Effort, TopLogprobs
from fucina.llm.server.conversation import (
    FREE_TEXT,
    Conversation,
    Conversing,
    Function,
    OutputFormat,
    earlier_call,
    text_of,
)
from fucina.llm.server.errors import invalid, unsupported
from fucina.llm.server.jobs import Choice, Job
from fucina.llm.server.routes.openai import ChunkWriter, StreamOptions, scored_tokens, tool_choice
from fucina.llm.server.service import service_of
from fucina.llm.text.channels import Event, Reasoning, Text
from fucina.llm.text.dialect import Message

router = APIRouter()

_MESSAGE_FIELDS = ("role", "content", "reasoning_content", "name", "tool_call_id")


class _Called(Body):
    name: str
    arguments: Any = ""


class _ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    def plain(self, where: str) -> Message:
        if self.content is None and self.role != "assistant":
            raise invalid(f"{where}.content", "Field required.")
        message: Message = {"role": self.role, "content": text_of(self.content, f"{where}.content")}
        if self.name:
            message["name"] = self.name
        if self.role == "tool":
            message["tool_call_id"] = self.tool_call_id
        if self.role == "assistant" and self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.role == "assistant" and self.tool_calls:
            message["tool_calls"] = [
                earlier_call(call.id, call.function.name, call.function.arguments, where)
                for call in self.tool_calls
            ]
        return message


class _Tool(Body):
    type: Literal["function"]
    function: Function


class ChatRequest(Conversing):
    messages: list[ChatMessage]
    n: Choices = 1
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: OutputFormat = FREE_TEXT
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def conversation(self) -> Conversation:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise unsupported("add_generation_prompt", "False without continue_final_message")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "It needs logprobs to be true.")
        schema = self.response_format.demanded("response_format")
        choice = tool_choice(self.tool_choice, self.parallel_tool_calls)
        return Conversation(
            [message.plain(f"messages[{index}]") for index, message in enumerate(self.messages)],
            choice.demands([tool.function.tool() for tool in self.tools], schema),
            self.template_arguments(self.reasoning_effort),
            self.continue_final_message,
        )

    @property
    def scores(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    service = service_of(request)
    received = await service.receive(request, ChatRequest)
    body = received.body
    job = await service.converse(
        received, await received.run(body.conversation), body.n, body.scores
    )
    return Answer(ChatWriter(job, body.stream_options), body.stream)


class ChatWriter(ChunkWriter):
    def __init__(self, job: Job, options: StreamOptions) -> None:
        super().__init__(job, "chatcmpl-", "chat.completion.chunk", options)

    def open(self) -> str:
        first = {"role": "assistant", "content": ""}
        return "".join(self._delta(choice, first) for choice in self.job.choices)

    def write(self, choice: Choice, events: list[Event]) -> str:
        deltas = [self._change(choice, event) for event in events]
        scores = self._scores(choice) if self.job.scored else None
        text = ""
        if scores and scores["content"]:  # They go with the first delta, or alone if there is none.
            text += self._delta(choice, deltas.pop(0) if deltas else {}, scores)
        for delta in deltas:
            text += self._delta(choice, delta)
        if choice.ended:
            text += self._delta(choice, {}, reason=choice.finish_reason)
        return text

    def whole(self) -> dict[str, Any]:
        choices = []
        for choice in self.job.choices:
            choice.read()
            message = api_message(choice.message()) | {"refusal": None}
            fields = {"message": message, "finish_reason": choice.finish_reason}
            scores = self._scores(choice) if self.job.scored else None
            choices.append({"index": choice.index, **fields, "logprobs": scores})
        return self.body("chat.completion", choices)

    def _change(self, choice: Choice, event: Event) -> dict[str, Any]:
        if isinstance(event, Text):
            return {"content": event.text}
        if isinstance(event, Reasoning):
            return {"reasoning_content": event.text}
        index = next(index for index, call in enumerate(choice.calls) if call is event)
        return {"tool_calls": [{"index": index, **_api_call(event.in_message())}]}

    def _delta(
        self, choice: Choice, delta: dict[str, Any], scores: object = None, reason: object = None
    ) -> str:
        fields = {"index": choice.index, "delta": delta, "logprobs": scores}
        return self.chunk(fields | {"finish_reason": reason})

    def _scores(self, choice: Choice) -> dict[str, Any]:
        return {"content": scored_tokens(self.job.tokenizer, choice.read_scores()), "refusal": None}


def api_message(message: Message) -> dict[str, Any]:
    """Return a message that is in a template's terms in the API's."""
    shown = {name: message[name] for name in _MESSAGE_FIELDS if name in message}
    if calls := message.get("tool_calls"):
        shown |= {"content": message["content"] or None, "tool_calls": [*map(_api_call, calls)]}
    return shown


def _api_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    named = {"name": function.get("name"), "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": named}
