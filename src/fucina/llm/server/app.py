"""The application: its routes, its errors, and its life from the first load to the last reply."""

import asyncio
import logging
import socket
import sys
from collections.abc import Iterable
from typing import Protocol

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from fucina.errors import FucinaError, InputError, QueueFullError
from fucina.llm.server.errors import ApiError, api_error
from fucina.llm.server.guards import Access, guarded
from fucina.llm.server.kept import Kept
from fucina.llm.server.routes import chat, completions, messages, monitor, responses, sessions
from fucina.llm.server.service import Service, service_of
from fucina.progress import log
from fucina.signals import STOPS, handling

DRAIN_SECONDS = 60
MAX_OPEN_REQUESTS = 2048

_KEEP_CONNECTION_SECONDS = 75  # Longer than clients keep theirs, so that they close first.
_SWITCH_SECONDS = 0.0005  # How long a model's thread may wait each time that it wants the GIL.


class Backend(Protocol):
    """What a server answers from: a `Service`, or replicas that each have one."""

    state: str
    open_requests: int

    async def prepare(self) -> Iterable[str]:
        """Get ready for requests, and return the names of the served models."""

    def abandon(self) -> None:
        """End the open requests, each with an error that its client can read."""

    async def close(self) -> None: ...


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service, app.state.kept_responses = service, Kept(service.mark)
    for routes in (chat, completions, responses, messages, sessions, monitor):
        app.include_router(routes.router)
    for kind in (FucinaError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def _bounded(app: ASGIApp, service: Backend) -> ASGIApp:
    """Limit the open requests. Those that only read, such as /health, are always answered."""

    async def bounded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] in ("GET", "HEAD"):
            return await app(scope, receive, send)
        service.open_requests += 1
        try:
            if service.open_requests <= MAX_OPEN_REQUESTS:
                return await app(scope, receive, send)
            full = QueueFullError(f"{MAX_OPEN_REQUESTS:,} requests are open. Try again shortly.")
            return await api_error(full).response(scope)(scope, receive, send)
        finally:
            service.open_requests -= 1

    return bounded


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        path = request.scope["path"][:200]
        message = f"There is no route {request.method} {path}."
        if error.status_code == 404 and path.count("/v1") != 1:
            message += " The base URL of OpenAI's clients ends in /v1, and Anthropic's does not."
        error = ApiError(error.status_code, message, "unknown_url")
    refusal = api_error(error)
    service_of(request).metrics.refusals.labels(refusal.status).inc()
    return refusal.response(request.scope)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise InputError(f"Could not listen on port {port} of {host}: {reason}.") from None
    # Connections inherit it. Without it, a token could wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class BaseServer(uvicorn.Server):
    """Answers /health at once, prepares its backend, and serves until it is told to exit."""

    def __init__(
        self, service: Backend, app: ASGIApp, access: Access, listener: socket.socket
    ) -> None:
        config = uvicorn.Config(
            guarded(_bounded(app, service), access),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.CRITICAL,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_CONNECTION_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS + 2,
        )
        super().__init__(config)
        self.service, self._listener = service, listener
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run_until_stopped(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        _allow_open_files(3 * MAX_OPEN_REQUESTS)
        # uvicorn raises a signal again once it has drained, but a drained server has succeeded.
        with handling(STOPS, lambda *_: None):
            asyncio.run(self._live())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.state = "draining"
        if self.service.open_requests:
            log.info(
                "Finishing the open requests, for up to %s s. Ctrl-C ends them.", DRAIN_SECONDS
            )
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self.service.abandon)
        await super().shutdown(sockets)
        self.service.abandon()

    async def _live(self) -> None:
        loading = asyncio.create_task(self._prepare())
        try:
            await self.serve([self._listener])
        finally:
            await self.service.close()
        if loading.done():
            loading.result()

    async def _prepare(self) -> None:
        try:
            names = await self.service.prepare()
        except BaseException:
            self.should_exit = True
            raise
        if not self.should_exit:
            self.service.state = "ok"
            log.info("Serving %s at %s", ", ".join(names), self.url)


class Server(BaseServer):
    """Serves models that are in this process."""

    def __init__(self, service: Service, access: Access, listener: socket.socket) -> None:
        super().__init__(service, create_app(service), access, listener)


def _allow_open_files(count: int) -> None:
    """A request takes one, or two at a front, and a shell's usual limit is 256 or 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
