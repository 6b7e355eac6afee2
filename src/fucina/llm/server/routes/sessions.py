"""/v1/sessions. A session's file is all its state: each request reads it, and saves any change."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from fucina.errors import ConflictError, FucinaError
from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.requests import Options
from fucina.llm.runtime.sessions import files
from fucina.llm.runtime.sessions.session import Session, Turn
from fucina.llm.server.answers import Answer
from fucina.llm.server.bodies import Body, Sampled
from fucina.llm.server.errors import ApiError, invalid, json_response, unsupported
from fucina.llm.server.jobs import Choice, Job, new_id
from fucina.llm.server.resident import Resident
from fucina.llm.server.routes.chat import ChatRequest, ChatWriter, api_message
from fucina.llm.server.service import Service, service_of
from fucina.llm.sources import registry
from fucina.llm.text.dialect import Message

router = APIRouter(prefix="/v1/sessions")

_MOST_OPEN = 32


class _Named(Body):
    name: str = Field(default_factory=lambda: new_id("session-"))


class _Creation(_Named, Sampled):
    system: str | None = None


class _Rewind(Body):
    turns: int = 1


@router.get("")
async def list_sessions(request: Request) -> Response:
    service = service_of(request)

    def listed() -> list[dict[str, Any]]:
        found = []
        for name in files.saved_names():
            with suppress(FucinaError):  # It is damaged, gone, or of a model that is not served.
                found.append(_summary(name, *_saved(service, name)))
        return found

    return json_response({"object": "list", "data": await asyncio.to_thread(listed)})


@router.post("")
async def create_session(request: Request) -> Response:
    service = service_of(request)
    received = await service.receive(request, _Creation)
    body = received.body

    def create(resident: Resident) -> None:
        _make_way(resident, body.name)
        session = resident.sessions.create(body.name)
        session.configure(body.system, **body.options())
        resident.sessions.save(session)

    with _claim(service, body.name):
        async with service.using(body.model) as resident:
            await received.run(create, resident)
        return await _show(service, body.name)


@router.get("/{name}")
async def show_session(request: Request, name: str) -> Response:
    return await _show(service_of(request), name)


@router.delete("/{name}")
async def delete_session(request: Request, name: str) -> Response:
    service = service_of(request)
    with _claim(service, name):
        await asyncio.to_thread(_saved, service, name)
        await asyncio.to_thread(files.remove_session, name)
    return json_response({"id": name, "object": "session", "deleted": True})


@router.post("/{name}/fork")
async def fork_session(request: Request, name: str) -> Response:
    service = service_of(request)
    new = (await service.receive(request, _Named)).body.name

    def fork(resident: Resident, session: Session) -> None:
        _make_way(resident, new)
        resident.sessions.save(session.fork(new))

    if new == name:
        raise ConflictError(f"There is already a session named {name!r}.")
    with _claim(service, new):
        return await _change(service, name, fork, shown=new)


@router.post("/{name}/rewind")
async def rewind_session(request: Request, name: str) -> Response:
    service = service_of(request)
    turns = (await service.receive(request, _Rewind)).body.turns

    def rewind(resident: Resident, session: Session) -> None:
        session.rewind(turns)
        resident.sessions.save(session)

    return await _change(service, name, rewind, shown=name)


@router.post("/{name}/save")
async def save_session(request: Request, name: str) -> Response:
    return await _change(service_of(request), name, lambda _, session: session.save(), shown=name)


@router.post("/{name}/chat/completions")
async def take_turn(request: Request, name: str) -> Response:
    service = service_of(request)
    received = await service.receive(request, ChatRequest)
    body = received.body
    if body.n > 1 or body.continue_final_message:
        raise unsupported("n" if body.n > 1 else "continue_final_message", "In a session, this")
    added = await received.run(body.conversation)
    choices: list[Choice] = []

    def prepare(messages: list[Message], options: Options) -> Reply:
        whole = replace(added, messages=[dict(message) for message in messages])
        choices.extend(service.choices(resident, whole, options, 1, body.scores))
        return choices[0].reply

    with _claim(service, name) as held:
        async with _opened(service, name) as (resident, session):
            if body.model not in (None, resident.name):
                raise invalid("model", f"This session is with {resident.name}.")
            begin = service.with_lane_for(received, added).run
            turn = await begin(Turn, session, added.messages, body.options(), prepare)
            held.callback(turn.close)
            job = service.start(resident, choices)
        return Answer(_TurnWriter(job, body, turn, held.pop_all()), body.stream)


class _TurnWriter(ChatWriter):
    """Commits the turn just before the answer's end, so a client that has the end has the turn."""

    def __init__(self, job: Job, body: ChatRequest, turn: Turn, held: ExitStack) -> None:
        super().__init__(job, body.stream_options)
        self._turn, self._held = turn, held

    def close(self) -> str:
        self._commit()
        return super().close()

    def whole(self) -> dict[str, Any]:
        body = super().whole()
        self._commit()
        return body

    def release(self) -> None:
        self._held.close()

    def _commit(self) -> None:
        with self._held:
            self._turn.commit(self.job.choices[0].message(), save=True)


def _claim(service: Service, name: str) -> ExitStack:
    """Keep other changes away from a session until the stack is closed."""
    if (name := files.checked_name(name)) in service.claimed_sessions:
        raise ConflictError(f"The session {name!r} is busy with another request.")
    service.claimed_sessions.add(name)
    held = ExitStack()
    held.callback(service.claimed_sessions.remove, name)
    return held


@asynccontextmanager
async def _opened(service: Service, name: str) -> AsyncIterator[tuple[Resident, Session]]:
    def session() -> Session:
        resident.sessions.trim(_MOST_OPEN)
        return resident.sessions.current(name, saved)

    model, saved = await asyncio.to_thread(_saved, service, name)
    async with service.using(model) as resident:
        yield resident, await asyncio.to_thread(session)


def _make_way(resident: Resident, name: str) -> None:
    """Only a file keeps a name taken: what is in memory may be deleted, or was never saved."""
    resident.sessions.forget(name)
    resident.sessions.trim(_MOST_OPEN)


async def _change(
    service: Service, name: str, change: Callable[[Resident, Session], None], shown: str
) -> Response:
    with _claim(service, name):
        async with _opened(service, name) as (resident, session):
            await asyncio.to_thread(change, resident, session)
        return await _show(service, shown)


async def _show(service: Service, name: str) -> Response:
    def show() -> Response:
        model, saved = _saved(service, name)
        messages = [api_message(message) for message in saved.conversation.all_messages()]
        return json_response(_summary(name, model, saved) | {"messages": messages})

    return await asyncio.to_thread(show)


def _saved(service: Service, name: str) -> tuple[str, files.Saved]:
    """Return the served name of a session's model, and the session. No others can be reached."""
    if saved := files.read_session(name):
        for naming in (str, registry.source_of):  # One model may have several names.
            for served in service.models.served.values():
                if naming(served.origin) == naming(saved.model):
                    return served.name, saved
    raise ApiError(404, f"No served model has a session named {name!r}.", "session_not_found")


def _summary(name: str, model: str, saved: files.Saved) -> dict[str, Any]:
    counts = {"turns": len(saved.conversation.turns), "tokens": len(saved.conversation.tokens)}
    return {"id": name, "object": "session", "model": model, "saved_at": saved.saved_at, **counts}
