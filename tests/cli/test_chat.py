"""`fucina chat` in a pseudo-terminal, read through a terminal emulator."""

import io
import os
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pexpect
import pyte
import pytest
from rich.console import Console

from fucina.cli.chat.markdown import MarkdownView, finished_length
from fucina.llm.runtime.sessions.files import read_session, remove_session
from fucina.llm.text.channels import Reasoning, Text
from tests.cli.terminals import spawn

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEFT, UP, ALT_ENTER = "\x1b[D", "\x1b[A", "\x1b\r"


class Window:
    def __init__(self, process):
        self.process, self.screen = process, pyte.Screen(100, 300)
        self.screen.write_process_input = process.send  # It answers where the cursor is.
        self._stream = pyte.Stream(self.screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def wait(self, condition):
        deadline = time.monotonic() + 300
        while not condition(self.text):
            assert time.monotonic() < deadline, self.text
            with suppress(pexpect.TIMEOUT):
                self._stream.feed(self.process.read_nonblocking(65536, 0.1))

    def enter(self, keys):
        """Type keys, and return what is shown until the next prompt."""
        before = self.text
        self.process.send(keys)
        self.wait(lambda text: text.count("\n") > before.count("\n") and text.endswith(">"))
        return self.text[len(before) :]

    def leave(self):
        self.process.sendeof()
        self.process.expect(pexpect.EOF, timeout=300)
        self.process.close()
        return self.process.exitstatus


@contextmanager
def chat(*arguments):
    words = "chat", *arguments, "--device", "cpu", "--threads", 1
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100", "LINES": "300"}
    with spawn(*words, env=environment, dimensions=(300, 100)) as process:
        window = Window(process)
        window.wait(lambda text: text.endswith(">"))
        yield window


def asked(name):
    return [message["content"] for message in read_session(name).conversation.messages[::2]]


def test_editing_history_and_the_commands(artifact, home):
    with chat(artifact, "--max-tokens", 3) as window:
        assert "/rewind [N]" in window.enter("/help\r")
        window.enter(f"Helo{LEFT}l\r")
        assert "Give the session a name" in window.enter("/save\r")
        assert window.enter("/save one\r").endswith("one>")
        assert "is: Be [brief]." in window.enter("/system Be [brief].\r")
        assert window.enter("/fork two\r").endswith("two>")
        window.enter("dropped\x03")
        window.enter(f"a{ALT_ENTER}b\r")
        assert "2 turns" in window.enter("/stats\r")
        assert "has 2 turns, so it cannot go back 3" in window.enter("/rewind 3\r")
        assert "no command /oops" in window.enter("/oops\r")
        window.enter("Last\r")
        assert "has 2 turns" in window.enter("/rewind\r")
        assert window.leave() == 0
    assert (asked("one"), asked("two")) == (["Hello"], ["Hello", "a\nb"])
    with chat(artifact, "--session", "two") as window:
        assert "after 2 turns" in window.text
        window.process.send(UP)
        window.wait(lambda text: text.endswith("/rewind"))
        assert "has 1 turn" in window.enter("\r")
    assert asked("two") == ["Hello"]  # The window was closed on it, and still nothing is lost.


@pytest.mark.hub
def test_a_real_reply_streams_and_ctrl_c_cancels_its_turn():
    name = f"terminal-{os.getpid()}-{time.time_ns()}"
    with chat(SMOL, "--session", name, "--frequency-penalty", -1) as window:
        window.process.send("Write a long story about a smith.\r")
        window.wait(lambda text: len(text.partition("a smith.")[2]) > 60)
        assert "Cancelled." in window.enter("\x03")
        assert "0 turns" in window.enter("/stats\r")
        assert window.leave() == 0
    assert asked(name) == []
    remove_session(name)


REPLY = """# Title

Use **bold**, a <div> and [a link](https://example.org).
Second line \x1b[2J

1. one

   more of one

2. two

```python
a = 1

b = 2
```

| x | y |
|---|---|
| 1 | 2 |
"""


def shown(events, height, monkeypatch):
    # The real clock must go on: another test's server may be running in a thread.
    monkeypatch.setattr("fucina.cli.chat.markdown.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("fucina.cli.chat.markdown._FRAME_SECONDS", 0)
    out = io.StringIO()
    console = Console(
        file=out, force_terminal=True, force_interactive=True, width=70, height=height
    )
    with MarkdownView(console) as view:
        for event in events:
            view.show([event])
    screen = pyte.HistoryScreen(70, height)
    pyte.Stream(screen).feed(out.getvalue().replace("\n", "\r\n"))
    scrolled = ["".join(line[x].data for x in range(70)) for line in screen.history.top]
    return [line.strip() for line in scrolled + screen.display if line.strip()]


def test_markdown_ends_up_the_same_in_any_pieces_and_keeps_its_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    whole = shown([Reasoning("Hmm."), Text(REPLY)], 60, monkeypatch)
    assert shown([Reasoning("Hmm."), *map(Text, REPLY)], 5, monkeypatch) == whole
    assert whole[:2] == ["Hmm.", "Title"]
    assert whole[2:4] == [
        "Use bold, a <div> and a link (https://example.org).",
        r"Second line \x1b[2J",
    ]
    assert not any("```" in line for line in whole)


def test_a_block_is_finished_only_when_the_next_has_a_whole_line():
    assert finished_length("a\n\nb") == finished_length("```\na\n\nb\n") == 0
    assert finished_length("a\n\nb\n") == 3
