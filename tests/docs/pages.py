"""The README and the manual, as Markdown's tokens."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Return the language and the text of each fenced block."""
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def _inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def spans(page):
    """Return what the prose has between backticks."""
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    targets = [token.attrGet("href") or token.attrGet("src") for token in _inline(page)]
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """Return the names that GitHub gives the page's headings."""
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
