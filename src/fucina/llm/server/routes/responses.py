"""OpenAI's /v1/responses: the route, and the items and events that it writes."""

import itertools
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from fucina.errors import ContextError
from fucina.llm.server.answers import STREAM_TYPE, Answer, Writer, event
from fucina.llm.server.errors import ApiError, api_error
from fucina.llm.server.jobs import Choice, Job
from fucina.llm.server.kept import Kept
from fucina.llm.server.routes.openai import scored_tokens
from fucina.llm.server.routes.response_requests import ResponseRequest, add_items
from fucina.llm.server.service import service_of
from fucina.llm.text.channels import Call, Event, Reasoning
from fucina.llm.text.dialect import Message

router = APIRouter()

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}


@router.post("/v1/responses")
async def responses(request: Request) -> Response:
    service = service_of(request)
    received = await service.receive(request, ResponseRequest)
    body, kept = received.body, request.app.state.kept_responses
    history = await received.run(body.history, kept)
    conversation = await received.run(body.conversation, history)
    try:
        job = await service.converse(received, conversation, logprobs=body.scores)
    except ContextError as error:
        if not body.stream:
            raise
        # Codex compacts its history only if it learns of this from the stream.
        events = _Events(body, service.models.find(body.model).name, kept)
        return Response(events.opening() + events.failure(api_error(error)), media_type=STREAM_TYPE)
    return Answer(ResponseWriter(job, body, kept, history), body.stream)


def error_event(error: ApiError, number: int) -> str:
    fields = error.for_openai()["error"]
    return event(
        "error", sequence_number=number, error=fields, **_summary(error), param=error.param
    )


def _summary(error: ApiError) -> dict[str, str]:
    return {"code": error.code or "server_error", "message": str(error)}


class _Events:
    """A response object, and the numbering of the events about it."""

    def __init__(self, body: ResponseRequest, model: str, kept: Kept) -> None:
        self.response: dict[str, Any] = body.settings() | {
            "id": kept.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        self._numbers = itertools.count()

    def emit(self, kind: str, **fields: object) -> str:
        return event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def opening(self) -> str:
        return "".join(
            self.emit(kind, response=self.response) for kind in ("created", "in_progress")
        )

    def failure(self, error: ApiError) -> str:
        self.response |= {"status": "failed", "error": _summary(error)}
        first = error_event(error, next(self._numbers))
        return first + self.emit("failed", response=self.response)


class ResponseWriter(Writer):
    def __init__(self, job: Job, body: ResponseRequest, kept: Kept, history: list[Message]) -> None:
        super().__init__(job)
        self._events, self._kept = _Events(body, job.model, kept), kept
        self._history = history if body.store else None
        self._emit, self._output = self._events.emit, self._events.response["output"]
        self._offered = {offered.tool.name: offered for offered in body.offered}
        self._item: dict[str, Any] | None = None
        """The message or reasoning that is being written."""
        self._place: dict[str, object] = {}
        self._texts: list[str] = []
        self._scores: list[dict[str, Any]] = []

    def open(self) -> str:
        return self._events.opening()

    def write(self, choice: Choice, events: list[Event]) -> str:
        text = ""
        for item in events:
            if isinstance(item, Call):
                text += self._end_item() + self._call(item)
                continue
            kind = "reasoning" if isinstance(item, Reasoning) else "message"
            if self._item is None or self._item["type"] != kind:
                text += self._end_item() + self._begin_item(kind)
            self._texts.append(item.text)
            scores = {"logprobs": self._new_scores(choice)} if kind == "message" else {}
            text += self._emit(f"{_PARTS[kind]}.delta", **self._place, delta=item.text, **scores)
        return text

    def close(self) -> str:
        cut = self.job.choices[0].finish_reason == "length"
        status, usage = "incomplete" if cut else "completed", self.job.usage()
        text = "" if self._output else self._begin_item("message")
        text += self._end_item(status)
        response = self._events.response
        response["status"] = status
        response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        if self._history is not None:
            add_items(self._history, response["output"])
            self._kept.add(response, self._history)
        return text + self._emit(status, response=response)

    def fail(self, error: ApiError) -> str:
        return self._events.failure(error)

    def whole(self) -> dict[str, Any]:
        self.news()
        self.close()
        return self._events.response

    def _new_scores(self, choice: Choice) -> list[dict[str, Any]]:
        scores = scored_tokens(self.job.tokenizer, choice.read_scores()) if self.job.scored else []
        self._scores += scores
        return scores

    def _add(self, item: dict[str, Any]) -> str:
        self._place = {"item_id": item["id"], "output_index": len(self._output)}
        self._output.append(item)
        return self._emit("output_item.added", output_index=len(self._output) - 1, item=item)

    def _done(self, item: dict[str, Any], status: str) -> str:
        item["status"] = status
        return self._emit("output_item.done", output_index=len(self._output) - 1, item=item)

    def _begin_item(self, kind: str) -> str:
        message = kind == "message"
        own: dict[str, Any] = {"role": "assistant"} if message else {"summary": []}
        item_id = self._kept.new_id("msg_" if message else "rs_")
        item = {"id": item_id, "type": kind, "status": "in_progress"}
        self._item, self._texts, self._scores = {**item, **own, "content": []}, [], []
        text = self._add(self._item)
        self._place["content_index"] = 0
        return text + self._emit("content_part.added", **self._place, part=self._part(kind))

    def _end_item(self, status: str = "completed") -> str:
        if (item := self._item) is None:
            return ""
        if item["type"] == "message":
            self._new_scores(self.job.choices[0])
        self._item, part = None, self._part(item["type"])
        item["content"] = [part]
        whole = {name: part[name] for name in ("text", "logprobs") if name in part}
        text = self._emit(f"{part['type']}.done", **self._place, **whole)
        text += self._emit("content_part.done", **self._place, part=part)
        return text + self._done(item, status)

    def _part(self, kind: str) -> dict[str, Any]:
        own = {"annotations": [], "logprobs": self._scores} if kind == "message" else {}
        return {"type": _PARTS[kind], "text": "".join(self._texts), **own}

    def _call(self, call: Call) -> str:
        offered = self._offered.get(call.name)
        kind, field, value = "function_call", "arguments", call.arguments_text
        if offered and offered.custom:
            kind, field = "custom_tool_call", "input"
            if isinstance(given := call.arguments.get("input"), str):
                value = given
        item_id = self._kept.new_id("fc_")
        item = {"id": item_id, "type": kind, "call_id": call.id, "name": call.name, field: ""}
        if offered and offered.namespace:
            item |= {"name": offered.name, "namespace": offered.namespace}
        item["status"] = "in_progress"
        text = self._add(item)
        item[field] = value
        text += self._emit(f"{kind}_{field}.delta", **self._place, delta=value)
        text += self._emit(
            f"{kind}_{field}.done", **self._place, name=item["name"], **{field: value}
        )
        return text + self._done(item, "completed")
