"""Where a chat reads and writes: a terminal with editing and Markdown, or plain streams."""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console

from fucina.cli.chat.markdown import MarkdownView
from fucina.cli.output import print_piece, printable
from fucina.errors import FucinaError
from fucina.llm.text.channels import Event, Text
from fucina.storage import data_dir, make_private

Show = Callable[[Sequence[Event]], None]


class Terminal(Protocol):
    def ask(self, label: str) -> str | None:
        """Return the next line, or None at the end."""

    def reply(self) -> AbstractContextManager[Show]: ...

    def tell(self, text: str) -> None: ...

    def fail(self, error: FucinaError) -> None: ...

    def hint(self, text: str) -> None:
        """Say what only a person at a terminal needs."""

    def recall(self, answer: Text) -> None:
        """Show a person where the conversation stands."""


def open_terminal() -> Terminal:
    return Interactive() if sys.stdin.isatty() and sys.stdout.isatty() else Piped()


class Interactive:
    def __init__(self) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._prompt: PromptSession[str] = PromptSession(history=_history(), key_bindings=keys)
        self._console = Console(markup=False, emoji=False, highlight=False)

    def ask(self, label: str) -> str | None:
        try:
            return self._prompt.prompt([("bold", f"{label}> ")])
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    @contextmanager
    def reply(self) -> Iterator[Show]:
        with MarkdownView(self._console) as view:
            yield view.show

    def tell(self, text: str) -> None:
        self._console.print(printable(text), style="dim")

    hint = tell

    def fail(self, error: FucinaError) -> None:
        self._console.print(f"Error: {printable(str(error))}", style="red")

    def recall(self, answer: Text) -> None:
        with self.reply() as show:
            show([answer])


class Piped:
    """Each line of standard input is a turn. Answers go to stdout, and the first error ends it."""

    def __init__(self) -> None:
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)

    def ask(self, label: str) -> str | None:
        return line.removesuffix("\n") if (line := sys.stdin.readline()) else None

    @contextmanager
    def reply(self) -> Iterator[Show]:
        def show(events: Sequence[Event]) -> None:
            print_piece("".join(event.text for event in events if isinstance(event, Text)))

        yield show
        print_piece("\n")

    def tell(self, text: str) -> None:
        print(printable(text), file=sys.stderr)

    def fail(self, error: FucinaError) -> None:
        raise error

    def hint(self, text: str) -> None:
        pass

    def recall(self, answer: Text) -> None:
        pass


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # A full disk must not end the chat.
            super().store_string(string)


def _history() -> History:
    try:
        make_private(data_dir("sessions"))
    except FucinaError:
        return InMemoryHistory()
    return _History(data_dir("sessions") / "history")
