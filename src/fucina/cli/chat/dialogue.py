"""What a line typed in a chat does: a turn, or one of the commands."""

import re
from collections.abc import Callable
from contextlib import closing
from typing import cast

from fucina.cli.chat.terminal import Terminal
from fucina.cli.output import columns
from fucina.cli.replies import describe_speed
from fucina.errors import DeviceError, FucinaError, InputError, UnsupportedError
from fucina.llm.artifact.peek import peek
from fucina.llm.runtime.generation import Generation
from fucina.llm.runtime.requests import Options
from fucina.llm.runtime.runtime import Runtime
from fucina.llm.runtime.sessions.conversation import Conversation
from fucina.llm.runtime.sessions.session import Session, Turn
from fucina.llm.runtime.sessions.store import SessionStore
from fucina.llm.sources import SourceName
from fucina.llm.text import Tokenizer, keys
from fucina.llm.text.channels import Text
from fucina.progress import log
from fucina.sizes import format_bytes

_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)
_HELP = (
    ("/system [TEXT]", "Show or set the system message; /system none removes it"),
    ("/rewind [N]", "Undo the last turn, or the last N"),
    ("/fork NAME", "Go on in a copy of this session"),
    ("/save [NAME]", "Save this session now, and from then on at each turn"),
    ("/stats", "Show the context used, the last turn's speed, and memory"),
    ("/exit", "Leave, as Ctrl-D does"),
    ("Ctrl-C", "Cancel the turn"),
    ("Alt-Enter", "Start a new line"),
    ("//TEXT", "Send /TEXT as a message"),
)


class Dialogue:
    """A session with a name is saved at each change, and with its keys and values at the end."""

    def __init__(self, runtime: Runtime, name: str | None, terminal: Terminal) -> None:
        self._runtime, self._terminal = runtime, terminal
        self._store = store = SessionStore(runtime)
        self._named = name is not None
        self._session = store.open(name) if name else Session(store, "unsaved", Conversation())
        self._last: Generation | None = None
        self._commands: dict[str, Callable[[str], str]] = {
            "system": self._system,
            "rewind": self._rewind,
            "fork": self._fork,
            "save": self._save,
            "stats": self._stats,
            "help": self._help,
            "?": self._help,
        }

    def run(self, system: str | None, options: Options) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        self._session.configure(system, **cast(Options, given))
        self._greet()
        while (line := self._terminal.ask(self._session.name if self._named else "")) is not None:
            if line.strip() in ("/exit", "/quit"):
                break
            try:
                self._take(line)
            except KeyboardInterrupt:
                self._terminal.tell("Cancelled.")
            except DeviceError:
                raise
            except FucinaError as error:
                self._terminal.fail(error)
            self._keep()
        if self._named and self._session.turns:
            self._session.save()

    def _greet(self) -> None:
        if turns := self._session.turns:
            self._terminal.tell(f"Continuing {self._session.name!r} after {_turns(turns)}.")
            self._terminal.recall(Text(self._session.messages[-1].get("content", "")))
        self._terminal.hint("/help lists the commands. Ctrl-C cancels a turn, and Ctrl-D leaves.")

    def _take(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line.strip()):
            if command[1] not in self._commands:
                raise InputError(f"There is no command /{command[1]}. /help lists them.")
            self._terminal.tell(self._commands[command[1]](command[2] or ""))
        elif line.strip():
            self._send(line[1:] if line.startswith("//") else line)

    def _send(self, text: str) -> None:
        turn = Turn(self._session, text, {})
        reader = self._store.dialect.reader(turn.reply.prompt)
        with closing(turn), closing(self._runtime.pieces(turn.reply)) as pieces:
            with self._terminal.reply() as show:
                for piece in pieces:
                    show(reader.push(piece))
                show(reader.finish())
            turn.commit()
        self._last = turn.reply.result()
        if len(self._session.token_ids) >= self._runtime.context:
            log.warning("The context is full. /rewind makes room.")

    def _keep(self) -> None:
        if self._named and not self._session.saved:
            try:
                self._store.save(self._session)
            except FucinaError as error:
                log.warning("The session is not saved. %s", error)

    def _system(self, text: str) -> str:
        if text:
            self._session.configure("" if text == "none" else text)
        messages = self._session.messages
        if messages and messages[0].get("role") == "system":
            return f"The system message is: {messages[0]['content']}"
        return "There is no system message."

    def _rewind(self, count: str) -> str:
        if not re.fullmatch(r"[0-9]{0,9}", count):
            raise InputError(f"/rewind takes a number of turns, not {count!r}.")
        self._session.rewind(int(count or 1))
        return f"Rewound. The session has {_turns(self._session.turns)}."

    def _fork(self, name: str) -> str:
        if not name:
            raise InputError("Give the new session a name, as in /fork idea.")
        fork = self._session.fork(name)
        try:
            fork.save()
        except FucinaError:
            self._store.forget(name)
            raise
        self._session, self._named = fork, True
        return f"Now in the session {fork.name!r}, which is saved at each turn."

    def _save(self, name: str) -> str:
        if name and not (self._named and name == self._session.name):
            return self._fork(name)
        if not self._named:
            raise InputError("Give the session a name, as in /save notes.")
        self._session.save()
        return f"Saved {self._session.name!r}."

    def _stats(self, _: str) -> str:
        status, used = self._runtime.status(), len(self._session.token_ids)
        memory, counts = status["memory"], status["counts"]
        weights, kv = (format_bytes(memory[key]) for key in ("weight_bytes", "kv_touched_bytes"))
        lines = [
            f"{_turns(self._session.turns)}; {used:,} of {self._runtime.context:,} tokens",
            *([describe_speed(self._last)] if self._last else []),
            f"{status['device']}: {weights} of weights, {kv} of keys and values",
        ]
        if counts["guessed_tokens"]:
            lines.append(f"Guesses: {counts['accepted_tokens']:,} of {counts['guessed_tokens']:,}")
        return "\n".join(lines)

    def _help(self, _: str) -> str:
        return "\n".join(columns(_HELP))


def require_template(model: SourceName) -> None:
    """Refuse a model that cannot chat, before its weights are downloaded or compiled."""
    metadata = peek(model).metadata
    if not metadata.get(keys.CHAT_TEMPLATE):
        Tokenizer(metadata)  # Where even this is missing, that is the cause.
        raise UnsupportedError(
            "The model has no chat template, so it cannot chat. Use its instruct version, or "
            "continue text with `fucina run`."
        )


def _turns(count: int) -> str:
    return f"{count:,} turn{'s' * (count != 1)}"
