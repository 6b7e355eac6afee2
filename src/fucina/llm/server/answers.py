"""Send a job's replies, as a stream of events or whole, for as long as its client is there."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fucina.llm.server.errors import ApiError, api_error, json_response, to_json
from fucina.llm.server.jobs import Choice, Job
from fucina.llm.text.channels import Event

KEEP_ALIVE_SECONDS = 15.0
STALL_SECONDS = 120.0

STREAM_TYPE = "text/event-stream; charset=utf-8"
_HEADERS = [
    (b"content-type", STREAM_TYPE.encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Writer(ABC):
    """Writes a job in one API's terms. For a stream, each method returns server-sent events."""

    keep_alive = ": keep-alive\n\n"

    def __init__(self, job: Job) -> None:
        self.job = job

    def open(self) -> str:
        return ""

    @abstractmethod
    def write(self, choice: Choice, events: list[Event]) -> str:
        """Write what is new in a choice. On the last call for it, `choice.ended` is set."""

    @abstractmethod
    def close(self) -> str: ...

    @abstractmethod
    def fail(self, error: ApiError) -> str: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """Read the finished job, and return the body of an answer that is not streamed."""

    def release(self) -> None:  # noqa: B027 (few writers hold anything)
        """Let go of whatever is held, however the answer has ended."""

    def news(self) -> str:
        return "".join([self.write(c, c.read()) for c in self.job.choices if not c.ended])


class Answer(Response):
    def __init__(self, writer: Writer, stream: bool) -> None:
        super().__init__()
        self._writer, self._job, self._stream = writer, writer.job, stream
        self._sends_begun = self._sends_ended = 0
        self._pinging = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._send_stream(send) if self._stream else self._send_whole(scope, receive, send)
        sending, leaving = asyncio.create_task(work), asyncio.create_task(departure(receive))
        try:
            await self._watch(sending, leaving)
        finally:
            self._job.close()
            self._writer.release()
            sending.cancel()
            leaving.cancel()

    async def _watch(self, sending: asyncio.Task[None], leaving: asyncio.Task[None]) -> None:
        """Wait until all is sent, the client leaves, or it has stopped reading."""
        stalled, interval = 0.0, KEEP_ALIVE_SECONDS
        while stalled < STALL_SECONDS:
            before = self._sends_ended
            done, _ = await asyncio.wait(
                (sending, leaving), timeout=interval, return_when=asyncio.FIRST_COMPLETED
            )
            if done:
                return sending.result() if sending in done else None
            quiet, blocked = self._sends_ended == before, self._sends_begun > self._sends_ended
            stalled = stalled + interval if quiet and blocked else 0
            if quiet and self._stream:
                self._pinging = True
                self._job.changed.set()
        return None

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._job.over.wait()
        if self._job.error is not None:
            response = self._job.error.response(scope)
        else:
            response = await asyncio.to_thread(lambda: json_response(self._writer.whole()))
        self._sends_begun += 1
        await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        job, writer = self._job, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self._send(send, writer.open())
        try:
            over = False
            while not over:
                await job.changed.wait()
                job.changed.clear()
                over = job.over.is_set()
                text = await asyncio.to_thread(writer.news) if job.scored else writer.news()
                await self._send(send, text or (writer.keep_alive if self._pinging else ""))
            last = writer.fail(job.error) if job.error else await asyncio.to_thread(writer.close)
        except Exception as error:
            last = writer.fail(api_error(error))
        self._sends_begun += 1
        await send({"type": "http.response.body", "body": last.encode()})

    async def _send(self, send: Send, text: str) -> None:
        if text:
            self._sends_begun += 1
            self._pinging = False
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            self._sends_ended += 1


async def departure(receive: Receive) -> None:
    """Wait until the client has gone."""
    while (await receive())["type"] != "http.disconnect":
        pass


def data(payload: object) -> str:
    return f"data: {to_json(payload)}\n\n"


def event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"
