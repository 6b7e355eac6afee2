"""From a request to a running job. Work that grows with a request stays off the HTTP loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.requests import Request

from fucina.llm.runtime.generation import Constraint
from fucina.llm.runtime.prompts import refuse_vast, require_room
from fucina.llm.runtime.requests import Options
from fucina.llm.server import bodies
from fucina.llm.server.conversation import Conversation
from fucina.llm.server.errors import shutting_down
from fucina.llm.server.jobs import Choice, Job
from fucina.llm.server.metrics import Metrics
from fucina.llm.server.models import Models
from fucina.llm.server.resident import Resident
from fucina.llm.text.grammar import Demands, Grammar

T = TypeVar("T")
B = TypeVar("B", bound=bodies.Body)


@dataclass(frozen=True)
class Received(Generic[B]):
    """A request's body, and the threads for work of its size."""

    body: B
    lane: ThreadPoolExecutor

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.lane, work, *arguments)


class Service:
    def __init__(
        self, models: Models, defaults: Options, arguments: dict[str, Any], mark: str = ""
    ) -> None:
        self.models, self.metrics = models, Metrics(models)
        self.mark = mark
        """Ends the ids of what it keeps in memory, so that they can be traced to a replica."""
        self.state = "loading"  # then "ok", then "draining"
        self.started = int(time.time())
        self._defaults, self._arguments = defaults, arguments
        self.jobs: set[Job] = set()
        self.open_requests = 0
        self.claimed_sessions: set[str] = set()
        # Each kind of costly work has its own threads, so that it waits only for its like.
        self._light, self._heavy = ThreadPoolExecutor(8), ThreadPoolExecutor(1)
        self._grammars, self._masks = ThreadPoolExecutor(4), ThreadPoolExecutor(4)

    async def prepare(self) -> list[str]:
        """Load the first model, and return the names of all."""
        async with self.using(next(iter(self.models.served))):
            return list(self.models.served)

    async def receive(self, request: Request, kind: type[B]) -> Received[B]:
        content = await bodies.read_bytes(request)
        lane = self._heavy if len(content) > bodies.LARGE_BODY else self._light
        parse = partial(bodies.parse, content, kind)
        if len(content) < bodies.SMALL_BODY:
            return Received(parse(), lane)
        return Received(await asyncio.wrap_future(lane.submit(parse)), lane)

    @asynccontextmanager
    async def using(self, model: str | None) -> AsyncIterator[Resident]:
        resident = await self.models.acquire(model)
        try:
            yield resident
        finally:
            self.models.release(resident)

    def start(self, resident: Resident, choices: list[Choice]) -> Job:
        """Queue the choices of a model that is in use. It stays in use until they end."""
        job = Job(resident, choices, self._settle)
        job.submit()
        self.models.hold(resident)
        self.jobs.add(job)
        return job

    async def converse(
        self,
        received: Received[Any],
        conversation: Conversation,
        count: int = 1,
        logprobs: int | None = None,
    ) -> Job:
        run, options = self.with_lane_for(received, conversation).run, received.body.options()
        async with self.using(received.body.model) as resident:
            choices = await run(self.choices, resident, conversation, options, count, logprobs)
            return self.start(resident, choices)

    def with_lane_for(self, received: Received[B], conversation: Conversation) -> Received[B]:
        """Move a request that needs a grammar to the threads for those."""
        costly = conversation.demands.binding and received.lane is self._light
        return Received(received.body, self._grammars) if costly else received

    def choices(
        self,
        resident: Resident,
        conversation: Conversation,
        options: Options,
        count: int,
        logprobs: int | None,
    ) -> list[Choice]:
        prompt, demands = self._encode(resident, conversation), conversation.demands
        constrain = self._constrainer(resident, demands, prompt) if demands.binding else None
        choices = []
        for index in range(count):
            constraint, own = constrain() if constrain else None, self.options(options, index)
            reply = resident.runtime.reply(prompt, own, constraint=constraint, logprobs=logprobs)
            reader = resident.dialect.reader(prompt, demands.tools, conversation.continued)
            choices.append(Choice(index, reply, reader, demands.parallel))
        return choices

    def options(self, requested: Options, index: int) -> Options:
        """The request's options go before the flags'. The runtime adds the model's own last."""
        options = self._defaults | requested
        if (seed := options.get("seed")) is not None:
            options["seed"] = seed + index
        return options

    def render(self, resident: Resident, conversation: Conversation) -> str:
        arguments = self._arguments | conversation.arguments
        messages, tools = conversation.messages, conversation.demands.tools
        return resident.dialect.render(messages, tools, arguments, conversation.continued)

    def abandon(self) -> None:
        """End the open jobs, each with an error that its client can read."""
        for job in list(self.jobs):
            job.close(shutting_down())

    async def close(self) -> None:
        await self.models.close()
        for lane in (self._light, self._heavy, self._grammars, self._masks):
            lane.shutdown(wait=False, cancel_futures=True)

    def _encode(self, resident: Resident, conversation: Conversation) -> list[int]:
        tokenizer, context = resident.runtime.tokenizer, resident.runtime.context
        refuse_vast("".join(m["content"] for m in conversation.messages), tokenizer, context)
        refuse_vast(text := self.render(resident, conversation), tokenizer, context)
        require_room(len(prompt := tokenizer.encode(text)), context, reply=True)
        return prompt

    def _constrainer(
        self, resident: Resident, demands: Demands, prompt: list[int]
    ) -> Callable[[], Constraint]:
        dialect, vocabulary = resident.dialect, resident.vocabulary()
        grammar = Grammar(demands, dialect.form, vocabulary.controls)
        text = grammar.write(dialect.thinks, dialect.opens_reasoning(prompt))
        return vocabulary.compile(text, self._masks)

    def _settle(self, job: Job) -> None:
        self.jobs.remove(job)
        self.models.release(job.resident)
        self.metrics.record(job)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
