"""The front's connections to one replica."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import aiohttp
from starlette.types import Scope
from yarl import URL

SILENCE_SECONDS = 30.0
_CONNECT_SECONDS = 5.0
_TELLTALES = (b"anthropic-version",)  # Of all headers, a route asks only whether this is there.

BROKEN = (aiohttp.ClientError, TimeoutError)
UNSENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
"""Those of them after which the replica cannot have seen the request."""


@dataclass(frozen=True)
class Address:
    """Of a replica that is ready."""

    url: str
    pid: int
    models: list[str]
    notices: Sequence[tuple[int, str]] = ()
    """What it logged as it loaded, each with its level."""


class Link:
    """Each request has a connection of its own: closing it cancels the request, and a refused one
    proves that another replica may be tried."""

    def __init__(self, address: Address, key: str) -> None:
        self.address, self.ready = address, True
        self.requests: set[asyncio.Task[Any]] = set()
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            headers={"x-api-key": key},
        )

    @asynccontextmanager
    async def asking(self, scope: Scope, content: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        path = "/" + quote(scope["path"].removeprefix("/"))
        url = URL(self.address.url + path, encoded=True)
        headers = {name.decode(): "1" for name, _ in scope["headers"] if name in _TELLTALES}
        task = asyncio.current_task()
        assert task is not None
        self.requests.add(task)
        try:
            async with self._client.request(
                scope["method"], url, data=content or None, headers=headers, allow_redirects=False
            ) as answer:
                yield answer
        except aiohttp.ClientError:
            self.ready = False  # At once, since a process that is dying may still take connections.
            raise
        finally:
            self.requests.discard(task)

    async def read(self, path: str) -> str:
        url = self.address.url + path
        async with asyncio.timeout(SILENCE_SECONDS), self._client.get(url) as answer:
            answer.raise_for_status()
            return await answer.text()

    async def check(self) -> bool:
        """Find out whether the replica is ready."""
        try:
            await self.read("/health")
            self.ready = True
        except BROKEN as error:
            self.ready = False
            if isinstance(error, TimeoutError):
                self.cut()
        return self.ready

    def cut(self) -> None:
        """Cancel its requests. When a machine vanishes, nothing else would end them."""
        for task in self.requests:
            task.cancel()

    async def close(self) -> None:
        await self._client.close()
