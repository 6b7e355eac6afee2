"""The command that a missing extra names. `test_environments.py` runs such commands."""

import importlib.util
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest

from fucina.extras import mend

DECLARED = [
    "numpy>=2.0",
    "ziglang>=0.14; sys_platform != 'nowhere'",
    "ray[serve]>=2.61; extra == 'ray'",
    "aiohttp; extra == 'ray'",
    "cuda-bindings; (sys_platform == 'nowhere') and extra == 'cuda'",
]


@pytest.fixture
def machine(monkeypatch):
    """Give the set of the installers that there are."""
    present = {"pip"}
    monkeypatch.setattr(metadata, "requires", lambda name: DECLARED)
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in present)
    monkeypatch.setattr(shutil, "which", lambda name: name in present)
    return present


@pytest.mark.parametrize(
    ("installers", "start"),
    [
        ({"pip", "uv", "ensurepip"}, "PYTHON -m pip install"),
        ({"uv", "ensurepip"}, "uv pip install --python PYTHON"),
        ({"ensurepip"}, "PYTHON -m ensurepip && PYTHON -m pip install"),
        (set(), "uv pip install --python PYTHON"),
    ],
)
def test_it_names_this_python_an_installer_and_the_extras_libraries(machine, installers, start):
    machine.clear()
    machine.update(installers)
    start = start.replace("PYTHON", "'/my env/python'")
    assert mend("ray") == f"Install it with `{start} 'ray[serve]>=2.61' aiohttp`."


def test_an_extra_that_is_empty_here_names_no_command(machine):
    assert mend("cuda") == "That extra does not exist for this system."


def test_a_clone_that_is_not_installed_names_its_folder(machine, monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda name: metadata.distribution("no-such-thing"))
    assert f"--editable '{Path(__file__).parents[2]}[ray]'`" in mend("ray")
