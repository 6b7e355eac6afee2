"""Pass one replica's answer on to its client, and end it with an error if it breaks off."""

import asyncio

import aiohttp
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fucina.llm.server import answers
from fucina.llm.server.errors import ApiError
from fucina.llm.server.routes import messages, openai, responses

_OWN_HEADERS = (b"connection", b"content-length", b"date", b"transfer-encoding", b"vary")
"""The front writes these itself."""
_EVENT_END = b"\n\n"


class Relay:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self._streaming = self._ended = False
        self._events = 0

    async def pass_on(self, answer: aiohttp.ClientResponse) -> None:
        headers = [(name.lower(), value) for name, value in answer.raw_headers]
        headers = [(name, value) for name, value in headers if name not in _OWN_HEADERS]
        if answer.headers.get("content-type") != answers.STREAM_TYPE:
            whole = Response(await answer.read(), answer.status)
            whole.raw_headers += headers
            return await self.respond(whole)
        self._streaming = True
        await self._send(
            {"type": "http.response.start", "status": answer.status, "headers": headers}
        )
        unfinished = b""
        async for chunk in answer.content.iter_any():
            # Only whole events go out, so that an error can follow any of them.
            events, end, unfinished = (unfinished + chunk).rpartition(_EVENT_END)
            if end:
                self._events += events.count(b"\ndata: ")
                await self._write(events + end, more=True)
        return await self._write(unfinished, more=False)

    async def respond(self, response: Response) -> None:
        self._ended = True
        await response(self.scope, self._receive, self._send)

    async def fail(self, error: ApiError) -> None:
        if self._ended:
            return
        if not self._streaming:
            await self.respond(error.response(self.scope))
        elif self.scope["path"] == "/v1/responses":
            await self._write(responses.error_event(error, self._events).encode(), more=False)
        else:
            api = messages if self.scope["path"] == "/v1/messages" else openai
            await self._write(api.error_event(error).encode(), more=False)

    async def _write(self, body: bytes, more: bool) -> None:
        self._ended = not more
        try:
            async with asyncio.timeout(answers.STALL_SECONDS):
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
        except TimeoutError:  # The client has stopped reading, so it is told nothing more.
            self._ended = True
            raise
