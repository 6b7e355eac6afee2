"""A conversation that a model continues, turn by turn."""

import copy
import math
import reprlib
import threading
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack, cast

from fucina.errors import ConflictError, FucinaError, InputError
from fucina.llm.runtime.generation import Generation, Reply, Stream
from fucina.llm.runtime.requests import Options
from fucina.llm.runtime.sessions import files
from fucina.llm.runtime.sessions.conversation import Conversation, Message, SamplerState, plain_copy
from fucina.llm.runtime.sessions.snapshots import load_snapshot, save_snapshot
from fucina.llm.text.chat import checked_message
from fucina.progress import log

if TYPE_CHECKING:
    from fucina.llm.runtime.sessions.store import SessionStore

Input = str | Sequence[Mapping[str, Any]]
"""A user's text, or chat messages."""

_WORTH_LOADING = 128
"""Fewer tokens than this are computed again, rather than read from disk, during a turn."""


class Session:
    """A named conversation with a model, as `Model.session` returns it.

    Threads may share a session, which takes one turn at a time. A turn that fails or is cancelled
    leaves it exactly as it was. Nothing is written until `save`.
    """

    def __init__(self, store: "SessionStore", name: str, conversation: Conversation) -> None:
        self._store, self._runtime = store, store.runtime
        self._name, self._conversation = name, conversation
        self._saved: files.Saved | None = None
        # A weak reference to the open turn, so that a stream that is dropped frees the session.
        self._turn: Callable[[], Turn | None] = lambda: None
        self._lock = threading.RLock()

    @property
    def name(self) -> str:
        """What it is saved and found by."""
        return self._name

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation, with the system message first if it has one."""
        return copy.deepcopy(self._conversation.all_messages())

    @property
    def token_ids(self) -> list[int]:
        """The ids of the last turn's prompt, which holds the turns before it, and of its reply."""
        return list(self._conversation.tokens)

    @property
    def turns(self) -> int:
        """How many turns it has had, which is as many as `rewind` can undo."""
        return len(self._conversation.turns)

    @property
    def saved(self) -> bool:
        """Whether the session is as it was last saved or restored."""
        return self._saved is not None and self._saved.conversation == self._conversation

    def send(self, message: Input, **options: Unpack[Options]) -> Generation:
        """Add a message and its reply. Options count for this turn, and a `seed` from it on."""
        with closing(Turn(self, message, options)) as turn:
            (generation,) = self._runtime.finish([turn.reply])
            turn.commit()
        return generation

    def stream(self, message: Input, **options: Unpack[Options]) -> Stream:
        """Like `send`, but yield the text as it comes. The turn counts once all of it is read."""
        return Stream(Turn(self, message, options).pieces())

    def configure(self, system: str | None = None, **options: Unpack[Options]) -> None:
        """Set the system message (an empty one removes it), and options for all later turns.

        What is left out stays as it is. An option given as None goes back to the model's default.
        """
        if not isinstance(system, str | None):
            raise InputError(f"A system message is text, not {reprlib.repr(system)}.")
        seed = self._runtime.reply([0], options).sampler.seed  # This checks the options.
        with self._lock:
            changed = self._idle()
            merged = _stored(_usable(changed.options) | options | {"seed": None})
            changed = replace(changed, options=merged)
            if system is not None:
                changed = replace(changed, system=plain_copy(system, "this system message") or None)
            if options.get("seed") is not None:
                changed = replace(changed, sampler=SamplerState(seed))
            self._conversation = changed

    def rewind(self, turns: int = 1) -> None:
        """Undo the last turns, the random numbers that they used included."""
        with self._lock:
            self._conversation = self._idle().rewound(turns)

    def fork(self, name: str) -> "Session":
        """Return a new session that starts as this one stands. They share keys and values."""
        return self._store.create(name, self._conversation)

    def save(self) -> None:
        """Write the session whole or not at all. Its keys and values follow, if they can."""
        with self._lock:
            self._store.save(self)
            try:
                save_snapshot(self._runtime, files.state_path(self._name), self._next_tokens())
            except FucinaError as error:
                log.warning("The session is saved, but not its keys and values. %s", error)

    def restore(self) -> None:
        """Go back to what was last saved under this name."""
        with self._lock:
            self._idle()
            if (saved := files.read_session(self._name)) is None:
                raise InputError(f"The session {self._name!r} has not been saved.")
            self._take(saved)

    def _take(self, saved: files.Saved) -> None:
        self._saved, self._conversation = saved, saved.conversation
        path = files.state_path(self._name)
        if self.turns and (reason := load_snapshot(self._runtime, path, self._next_tokens())):
            log.warning(
                "The next turn of %r reads the conversation again, since its cache %s.",
                self._name,
                reason,
            )

    def _idle(self) -> Conversation:
        if self._turn() is not None:
            raise ConflictError(
                f"The session {self._name!r} is in a turn. Finish or close that first."
            )
        return self._conversation

    def _next_tokens(self) -> list[int]:
        """Return how the next prompt will begin, which a template may spell unlike the last."""
        try:
            return self._store.encode([*self.messages, {"role": "user", "content": ""}])
        except FucinaError:
            return self.token_ids


class Turn:
    """A reply that changes its session if it is committed, and not if it is closed or dropped.

    `prepare` makes the reply from all the messages and the options, in place of the usual way.
    """

    def __init__(
        self,
        session: Session,
        message: Input,
        options: Options,
        prepare: Callable[[list[Message], Options], Reply] | None = None,
    ) -> None:
        self._session, store = session, session._store
        self._added = _messages_of(message)
        with session._lock:
            self._before = before = session._idle()
            given = {name: value for name, value in options.items() if value is not None}
            merged = _usable(before.options) | {"seed": before.sampler.seed} | given
            self.reply = (prepare or store.prepare)(
                [*before.all_messages(), *self._added], cast(Options, merged)
            )
            if "seed" not in given:
                self.reply.sampler.position = before.sampler.position
            if session._saved is not None and len(before.tokens) >= _WORTH_LOADING:
                path = files.state_path(session.name)  # The cache may have dropped its pages.
                load_snapshot(store.runtime, path, self.reply.prompt[:-1], _WORTH_LOADING)
            session._turn = weakref.ref(self)

    def pieces(self) -> Generator[str, None, Generation]:
        with closing(self):
            generation = yield from self._session._runtime.pieces(self.reply)
            self.commit()
        return generation

    def commit(self, answer: Mapping[str, Any] | None = None, save: bool = False) -> None:
        """Add the turn, whose reply has been read as the message `answer`, to the session.

        With `save`, the turn counts only if the session can be written too.
        """
        session, reply = self._session, self.reply
        message = plain_copy(answer or session._store.answer_of(reply), "this reply")
        sampler = SamplerState(reply.sampler.seed, reply.sampler.position)
        after = self._before.after([*self._added, message], reply.prompt + reply.token_ids, sampler)
        with session._lock:
            if session._turn() is not self or not reply.done or reply.error or reply.cancelled:
                raise ValueError("only an open turn with a finished reply can be committed")
            if save:
                session._store.save(session, after)
            session._conversation = after
            self.close()

    def close(self) -> None:
        self._session._runtime.cancel(self.reply)
        if self._session._turn() is self:
            self._session._turn = lambda: None


def _messages_of(message: Input) -> list[Message]:
    given = [{"role": "user", "content": message}] if isinstance(message, str) else message
    if not isinstance(given, list | tuple) or not given:
        raise InputError(f"A turn takes text or a list of messages, not {reprlib.repr(message)}.")
    copies = plain_copy(given, "this message")
    return [{"content": "", **checked_message(each, i)} for i, each in enumerate(copies)]


def _stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has only text for keys, and no infinity, so biases become pairs, with null to forbid."""
    kept = {name: value for name, value in options.items() if value is not None}
    if "logit_bias" in kept:
        biases = kept["logit_bias"].items()
        kept["logit_bias"] = [[token, None if b == -math.inf else b] for token, b in biases]
    return cast(dict[str, Any], plain_copy(kept, "these options"))


def _usable(stored: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(stored)
    with suppress(KeyError, TypeError, ValueError):  # A damaged list is refused with the options.
        biases = stored["logit_bias"]
        options["logit_bias"] = {token: -math.inf if b is None else b for token, b in biases}
    return options
