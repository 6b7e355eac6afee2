"""What the pages point to exists, and what is public is in them."""

import re

import pytest

from tests.cli.tree import COMMANDS
from tests.docs.pages import PAGES, ROOT, anchors, links, name_of, spans

README, BENCHMARKS = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
OTHER_PROGRAMS_FLAGS = {"--tool"}
each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def text_of(paths):
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


@each_page
def test_links_lead_somewhere(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {ROOT / link.partition("#")[0] for link in links(README)} >= set(PAGES) - {README}


@each_page
def test_flags_exist(page):
    known = {flag for command in COMMANDS.values() for each in command.params for flag in each.opts}
    known |= {"--help", *OTHER_PROGRAMS_FLAGS}
    if page == BENCHMARKS:
        known |= set(re.findall(r'"(--[\w-]+)"', text_of(ROOT.glob("benchmarks/*.py"))))
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(spans(page)))) <= known


@each_page
def test_source_files_exist(page):
    files = [
        path.as_posix()
        for top in ("src", "tests", "benchmarks")
        for path in (ROOT / top).rglob("*")
    ]
    for name in re.findall(r"[\w/]*\w\.(?:py|c|h|cu|wgsl)\b", " ".join(spans(page))):
        assert any(file.endswith(f"/{name}") for file in files), name


def test_every_variable_of_the_environment_is_in_the_manual():
    read = set(re.findall(r'"(FUCINA_[A-Z_]+)"', text_of(ROOT.glob("src/**/*.py"))))
    assert "FUCINA_HOME" in read
    assert read <= set(re.findall(r"FUCINA_[A-Z_]+", text_of(PAGES)))


def test_the_readme_repeats_only_figures_of_the_benchmarks():
    def figures(text):
        return set(re.findall(r"\d+(?:[,.]\d+)*", text))

    speed = README.read_text(encoding="utf-8").partition("## Results")[2].partition("\n## ")[0]
    assert len(figures(speed)) > 10
    assert figures(speed) <= figures(text_of([BENCHMARKS]))
