"""One request's replies. They are read from their own lists, so a slow client queues nothing."""

import asyncio
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.scores import TokenScore
from fucina.llm.server.errors import ApiError, api_error
from fucina.llm.server.resident import Resident
from fucina.llm.text.channels import Call, Event, Reader, Reasoning, Text
from fucina.llm.text.dialect import Message


class Choice:
    """A reply, and how far it has been read."""

    def __init__(self, index: int, reply: Reply, reader: Reader, parallel: bool = True) -> None:
        self.index, self.reply = index, reply
        self.prompt_index = 0
        """Which of the request's prompts it answers."""
        self.ended = False
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[Call] = []
        self._reader, self._parallel = reader, parallel
        self._pieces = self._scores = 0

    def read(self) -> list[Event]:
        """Return all that is new, however many steps have passed."""
        reply = self.reply
        # Asked before the pieces are taken, since the model's thread may add the last in between.
        done = reply.done and reply.error is None and not reply.cancelled
        pieces = reply.pieces[self._pieces :]
        self._pieces += len(pieces)
        events = self._reader.push("".join(pieces))
        if done:
            events += self._reader.finish()
            self.ended = True
        return [event for event in events if self._keep(event)]

    def read_scores(self) -> list[TokenScore]:
        scores = self.reply.logprobs[self._scores :]
        self._scores += len(scores)
        return scores

    def message(self) -> Message:
        """Return all that has been read, as chat templates take it."""
        message: Message = {"role": "assistant", "content": "".join(self.texts)}
        if self.thoughts:
            message["reasoning_content"] = "".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = [call.in_message() for call in self.calls]
        return message

    @property
    def finish_reason(self) -> str | None:
        if not self.ended:
            return None
        reason = self.reply.finish_reason
        return "tool_calls" if self.calls and reason == "stop" else reason

    def _keep(self, event: Event) -> bool:
        if isinstance(event, Text):
            self.texts.append(event.text)
        elif isinstance(event, Reasoning):
            self.thoughts.append(event.text)
        elif self._parallel or not self.calls:
            self.calls.append(event)
        else:
            return False
        return True


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    completion: int
    reasoning: int


class Job:
    """`settled` is called once, when the model has no more to do for it."""

    def __init__(
        self, resident: Resident, choices: list[Choice], settled: Callable[["Job"], None]
    ) -> None:
        self.resident, self.choices = resident, choices
        self.model, self.tokenizer = resident.name, resident.runtime.tokenizer
        self.replies = [choice.reply for choice in choices]
        self.scored = any(reply.observer is not None for reply in self.replies)
        self.created = int(time.time())
        self.started = time.monotonic()
        self.first_token: float | None = None
        self.error: ApiError | None = None
        self.changed, self.over = asyncio.Event(), asyncio.Event()
        self._settled = settled

    def submit(self) -> None:
        self.resident.submit(self.replies, self._notice)

    def close(self, error: ApiError | None = None) -> None:
        """Cancel whatever is unfinished."""
        if not self.over.is_set():
            self.error = error
            self.resident.withdraw(self.replies)
            self.over.set()
            self.changed.set()
            self._settled(self)

    def prompt_usage(self) -> tuple[int, int]:
        """Return the prompts' tokens and the cached ones. Choices that share one count it once."""
        cached: dict[int, int] = {}
        lengths: dict[int, int] = {}
        for choice in self.choices:
            group, reply = choice.prompt_index, choice.reply
            lengths[group] = len(reply.prompt)
            cached[group] = min(cached.get(group, reply.cached_tokens), reply.cached_tokens)
        return sum(lengths.values()), sum(cached.values())

    def usage(self) -> Usage:
        completion = sum(len(reply.token_ids) for reply in self.replies)
        thoughts = ("".join(choice.thoughts) for choice in self.choices if choice.thoughts)
        reasoning = sum(len(self.tokenizer.encode(text)) for text in thoughts)
        return Usage(*self.prompt_usage(), completion, min(reasoning, completion))

    def _notice(self) -> None:
        if self.first_token is None:
            self.first_token = time.monotonic()
        self.changed.set()
        ended = [reply for reply in self.replies if reply.done]
        if self.resident.fault is not None:
            self.close(self.resident.fault)
        elif errors := [reply.error for reply in ended if reply.error is not None]:
            self.close(api_error(errors[0]))
        elif len(ended) == len(self.replies):
            self.close()


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
