"""The sessions of one loaded model, and how that model's prompts and replies become messages."""

import threading
from functools import cached_property

from fucina.errors import ConflictError
from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.prompts import refuse_vast
from fucina.llm.runtime.requests import Options
from fucina.llm.runtime.runtime import Runtime
from fucina.llm.runtime.sessions import files
from fucina.llm.runtime.sessions.conversation import Conversation, Message
from fucina.llm.runtime.sessions.session import Session
from fucina.llm.text.channels import Reasoning, Text
from fucina.llm.text.chat import checked_message
from fucina.llm.text.dialect import Dialect
from fucina.progress import log


class SessionStore:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._sessions: dict[str, Session] = {}
        self._lock = threading.Lock()

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self.runtime.tokenizer)

    def find(self, name: str) -> Session | None:
        """Return the session of that name that is open, or else saved."""
        name = files.checked_name(name)
        with self._lock:
            if name not in self._sessions and (saved := files.read_session(name)):
                session = Session(self, name, saved.conversation)
                if saved.model != self.runtime.name:
                    log.info("The session %r was saved with the model %s.", name, saved.model)
                session._take(saved)
                self._sessions[name] = session
            return self._sessions.get(name)

    def current(self, name: str, saved: files.Saved) -> Session:
        """Return the session as its file has it, whoever wrote that, and whatever failed since."""
        name = files.checked_name(name)
        with self._lock:
            session = self._sessions.pop(name, None)
            if session is None or not session.saved or session._saved != saved:
                session = Session(self, name, saved.conversation)
                session._take(saved)
            self._sessions[name] = session
            return session

    def trim(self, most: int) -> None:
        """Forget all but the sessions that were last made or asked for by `current`."""
        with self._lock:
            self._sessions = dict(list(self._sessions.items())[-most:])

    def open(self, name: str) -> Session:
        """Like `find`, but start a session where there is none."""
        name = files.checked_name(name)
        if session := self.find(name):
            return session
        with self._lock:
            return self._sessions.setdefault(name, Session(self, name, Conversation()))

    def create(self, name: str, conversation: Conversation | None = None) -> Session:
        name = files.checked_name(name)
        with self._lock:
            if name in self._sessions or files.session_path(name).exists():
                raise ConflictError(f"There is already a session named {name!r}.")
            self._sessions[name] = Session(self, name, conversation or Conversation())
            return self._sessions[name]

    def save(self, session: Session, conversation: Conversation | None = None) -> None:
        """Write a session without its keys and values, which is quick."""
        with session._lock:
            revision = session._saved.revision if session._saved else None
            session._saved = files.write_session(
                session.name, self.runtime.name, conversation or session._conversation, revision
            )

    def forget(self, name: str) -> None:
        """Drop an open session from memory. Its file stays."""
        with self._lock:
            self._sessions.pop(files.checked_name(name), None)

    def encode(self, messages: list[Message]) -> list[int]:
        tokenizer = self.runtime.tokenizer
        checked = [{"content": "", **checked_message(m, i)} for i, m in enumerate(messages)]
        text = self.dialect.render(checked)
        refuse_vast(text, tokenizer, self.runtime.context)
        return tokenizer.encode(text)

    def prepare(self, messages: list[Message], options: Options) -> Reply:
        return self.runtime.reply(self.encode(messages), options)

    def answer_of(self, reply: Reply) -> Message:
        reader = self.dialect.reader(reply.prompt)
        events = reader.push("".join(reply.pieces)) + reader.finish()
        text, thought = (
            "".join(event.text for event in events if isinstance(event, kind))
            for kind in (Text, Reasoning)
        )
        message = {"role": "assistant", "content": text}
        return message | {"reasoning_content": thought} if thought else message
