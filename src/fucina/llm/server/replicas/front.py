"""The one address of several replicas. It knows nothing of Ray."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fucina.errors import FucinaError
from fucina.llm.server import bodies
from fucina.llm.server.answers import departure
from fucina.llm.server.errors import ApiError, api_error, json_response, shutting_down
from fucina.llm.server.replicas.link import BROKEN, UNSENT, Address, Link
from fucina.llm.server.replicas.relay import Relay
from fucina.llm.server.replicas.reports import merged_metrics, merged_status
from fucina.llm.server.replicas.routing import Affinity, Router, affinity_of
from fucina.llm.server.routes.monitor import health_response
from fucina.progress import log
from fucina.version import VERSION

CHECK_SECONDS = 1.0

Locate = Callable[[], Awaitable[Address]]
"""Waits until a replica, or the one that replaces it, is ready. It raises if that cannot load."""


class Front:
    """A server's backend and its application. `key` is the replicas' own."""

    def __init__(self, replicas: Sequence[Locate], key: str) -> None:
        self.state, self.open_requests = "loading", 0
        self._replicas, self._key = replicas, key
        self._links: dict[int, Link] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._router = Router()
        self._abandoned, self._prepared = asyncio.Event(), asyncio.Event()
        self._large_bodies = ThreadPoolExecutor(1)

    async def prepare(self) -> Iterable[str]:
        try:
            addresses = await asyncio.gather(*(locate() for locate in self._replicas))
        except FucinaError:
            self.abandon()
            raise
        for replica, address in enumerate(addresses):
            self._links[replica] = Link(address, self._key)
            self._keepers.append(asyncio.create_task(self._keep(replica)))
        for level, text in dict.fromkeys(note for each in addresses for note in each.notices):
            log.log(level, "%s", text)
        self._prepared.set()
        return addresses[0].models

    def abandon(self) -> None:
        self._abandoned.set()

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        for link in self._links.values():
            await link.close()
        self._large_bodies.shutdown(wait=False, cancel_futures=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay = Relay(scope, receive, send)
        try:
            if report := await self._report(scope["method"], scope["path"]):
                return await relay.respond(report)
            content = await bodies.read_bytes(Request(scope, receive))
            await self._while_wanted(self._forward(relay, content), receive)
        except BROKEN:
            await relay.fail(_lost())
        except Exception as error:
            await relay.fail(api_error(error))
        return None

    async def _while_wanted(self, work: Awaitable[None], receive: Receive) -> None:
        """Do the work, unless its client leaves or the drain ends first."""
        working, leaving, ending = tasks = [
            asyncio.ensure_future(each)
            for each in (work, departure(receive), self._abandoned.wait())
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if working in done:
            if working.cancelled():  # Its link was cut.
                raise _lost()
            working.result()
        elif ending in done and leaving not in done:
            raise shutting_down()

    async def _forward(self, relay: Relay, content: bytes) -> None:
        affinity = await self._affinity(relay.scope["path"], content)
        await self._prepared.wait()
        while loads := {replica: len(link.requests) for replica, link in self._ready().items()}:
            link = self._links[self._router.choose(affinity, loads)]
            with suppress(*UNSENT):
                async with link.asking(relay.scope, content) as answer:
                    return await relay.pass_on(answer)
        raise ApiError(503, "No replica is ready. Try again shortly.", "no_replica")

    async def _affinity(self, path: str, content: bytes) -> Affinity:
        if len(content) < bodies.SMALL_BODY:
            return affinity_of(path, content)
        lane = self._large_bodies if len(content) > bodies.LARGE_BODY else None
        return await asyncio.get_running_loop().run_in_executor(lane, affinity_of, path, content)

    def _ready(self) -> dict[int, Link]:
        return {replica: link for replica, link in self._links.items() if link.ready}

    async def _keep(self, replica: int) -> None:
        """Follow a replica from each of its processes to the next."""
        link = self._links[replica]
        while True:
            while await link.check():
                await asyncio.sleep(CHECK_SECONDS)
            log.warning("Replica %d does not answer. The others take its requests.", replica)
            await self._regain(replica)
            log.info("Replica %d is ready again.", replica)

    async def _regain(self, replica: int) -> None:
        """Wait until the old process answers again, or its successor does."""
        link, told = self._links[replica], None
        while not await link.check():
            await asyncio.sleep(CHECK_SECONDS)
            try:
                address = await self._replicas[replica]()
            except FucinaError as error:
                if str(error) != told:
                    log.warning("Replica %d could not start again. %s", replica, error)
                told = str(error)
                continue
            if address != link.address:
                link.cut()
                link.address = address

    async def _report(self, method: str, path: str) -> Response | None:
        state = "failed" if self.state == "ok" and not self._ready() else self.state
        match method, path:
            case "GET" | "HEAD", "/health":
                return health_response(state)
            case "GET", "/status":
                own = {"version": VERSION, "status": state, "replicas": self._described()}
                return json_response(own | merged_status(await self._read_all(path)))
            case "GET", "/metrics":
                text = await asyncio.to_thread(merged_metrics, await self._read_all(path))
                return Response(text, media_type=CONTENT_TYPE_LATEST)
        return None

    def _described(self) -> list[dict[str, Any]]:
        return [
            {"replica": replica, "ready": link.ready, "open_requests": len(link.requests)}
            | {"url": link.address.url, "pid": link.address.pid}
            for replica, link in self._links.items()
        ]

    async def _read_all(self, path: str) -> dict[int, str]:
        links = self._ready()
        reads = (link.read(path) for link in links.values())
        texts = zip(links, await asyncio.gather(*reads, return_exceptions=True), strict=True)
        return {replica: text for replica, text in texts if isinstance(text, str)}


def _lost() -> ApiError:
    return ApiError(503, "The replica of this request was lost. Send it again.", "replica_lost")
