"""Shows Markdown while it is written: finished blocks are printed, and the last one is redrawn."""

import time
from collections.abc import Sequence
from typing import Self

from markdown_it import MarkdownIt
from rich.console import Console, Group
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from fucina.cli.output import printable
from fucina.llm.text.channels import Call, Event, Reasoning

_FRAME_SECONDS = 0.05
# Without HTML, since rich would drop a tag that the model only mentions.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


class MarkdownView:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(Group(), console=console, auto_refresh=False, transient=True)
        self._text, self._style, self._next_frame = "", "none", 0.0

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()
        self._print(len(self._text))

    def show(self, events: Sequence[Event]) -> None:
        for event in events:
            if not isinstance(event, Call):
                style = "dim italic" if isinstance(event, Reasoning) else "none"
                if style != self._style:
                    self._print(len(self._text))
                self._style = style
                self._text += printable(event.text.replace("\r", ""))
        if (start := time.monotonic()) >= self._next_frame:
            self._print(finished_length(self._text))
            lines = self._console.render_lines(self._rendered(self._text), pad=False)
            tail = lines[-max(1, self._console.height - 2) :]  # What scrolls off can't be redrawn.
            self._live.update(SegmentLines(tail, new_lines=True), refresh=True)
            end = time.monotonic()  # A long block is drawn less often, to leave the model its time.
            self._next_frame = end + max(_FRAME_SECONDS, 10 * (end - start))

    def _print(self, length: int) -> None:
        finished, self._text = self._text[:length], self._text[length:]
        if finished.strip():
            self._live.update(Group())
            self._console.print(self._rendered(finished))
            self._console.print()

    def _rendered(self, text: str) -> Markdown:
        markdown = Markdown("", style=self._style, hyperlinks=False)
        markdown.parsed = _PARSER.parse(text)
        for token in markdown.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # Models end a line where they mean to.
                    child.type = "hardbreak"
        return markdown


def finished_length(text: str) -> int:
    """Return where the last block starts. An unfinished line may yet join the block before it."""
    lines = text.split("\n")[:-1]
    tokens = _PARSER.parse("\n".join(lines))
    last = max((token.map[0] for token in tokens if token.level == 0 and token.map), default=0)
    return sum(len(line) + 1 for line in lines[:last])
