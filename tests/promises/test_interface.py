"""A program that was written against a release keeps working.

`interface.toml` lists all that is public. A release may add to it, and may not take anything
away, change a default, or change the order of what is given by place.
"""

import inspect
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import fucina
from fucina.llm.runtime.requests import Options
from fucina.llm.server.app import create_app
from tests.cli.tree import COMMANDS
from tests.docs.pages import ROOT, spans

PROMISED = tomllib.loads(Path(__file__).with_name("interface.toml").read_text())
EXPORTED = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (fucina, fucina.splat)
    for name in module.__all__
    if name != "splat"
}


def members(kind):
    assigned = re.findall(r"self\.(\w+)", inspect.getsource(kind))
    names = {*vars(kind), *inspect.get_annotations(kind), *assigned}
    return sorted(name for name in names if not name.startswith("_"))


def with_default(name, default):
    return name if default in (None, inspect.Parameter.empty) else f"{name}={default}"


def arguments(function):
    """Those before the star may be given by place."""
    by_place, by_name = [], []
    for each in inspect.signature(function).parameters.values():
        if each.name != "self":
            group = by_place if each.kind is each.POSITIONAL_OR_KEYWORD else by_name
            group.append(with_default(each.name, each.default))
    return [*by_place, "*", *sorted(by_name)]


def python():
    for name, value in EXPORTED.items():
        if not inspect.isclass(value):
            yield name, arguments(value)
            continue
        yield name, members(value)
        for member in members(value):
            if inspect.isfunction(method := getattr(value, member, None)):
                yield f"{name}.{member}", arguments(method)
    yield "options", sorted(Options.__annotations__)


def commands():
    for path, command in COMMANDS.items():
        places = [each.metavar for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each.param_type_name == "option"]
        flags = sorted(
            with_default(flag, None if each.default is False else each.default)
            for each in options
            for flag in each.opts + each.secondary_opts
        )
        yield " ".join(("fucina", *path)), places + flags


def routes():
    for path, methods in create_app(SimpleNamespace(mark="")).openapi()["paths"].items():
        yield path, sorted(map(str.upper, methods))


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")
@pytest.mark.parametrize("part", [python, commands, routes])
def test_the_interface_is_the_promised_one(part):
    assert dict(part()) == {name: words.split() for name, words in PROMISED[part.__name__].items()}


def test_all_of_the_python_interface_is_in_the_manual():
    manual = " ".join(spans(ROOT / "docs" / "api.md") + spans(ROOT / "docs" / "running.md"))
    promised = " ".join(f"{name} {words}" for name, words in PROMISED["python"].items())
    assert set(re.findall(r"\w+", re.sub(r"=\S+", "", promised))) <= set(re.findall(r"\w+", manual))


@pytest.mark.parametrize("name", EXPORTED)
def test_all_of_it_has_a_docstring(name):
    value = EXPORTED[name]
    assert value.__doc__
    assert not value.__doc__.startswith(f"{value.__name__}(")  # A dataclass makes one up.
    for member in members(value) if inspect.isclass(value) else ():
        if isinstance(each := vars(value).get(member), property) or inspect.isfunction(each):
            assert each.__doc__, member


def test_generate_explains_every_option():
    assert all(f"`{name}`" in fucina.Model.generate.__doc__ for name in Options.__annotations__)
