"""Heavy libraries that only some commands need, and the command that installs them."""

import importlib.util
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fucina.errors import FucinaError, UnsupportedError


@contextmanager
def needing(extra: str, purpose: str, kind: type[FucinaError] = UnsupportedError) -> Iterator[None]:
    """Turn a failed import in the block into an error that says what to install."""
    try:
        yield
    except ImportError as error:
        raise kind(f"{purpose} needs the {extra} extra ({error}). {mend(extra)}") from error


def mend(extra: str) -> str:
    """Return a sentence with the command that adds an extra to the running Python.

    The command names the extra's libraries and never `fucina[extra]`, which an installer may look
    up in an index. So it holds wherever fucina came from, and even if that place is gone.
    """
    requirements = _requirements(extra)
    if not requirements:
        return "That extra does not exist for this system."
    return f"Install it with `{_install_command(requirements)}`."


def _requirements(extra: str) -> list[str]:
    from importlib import metadata

    from packaging.markers import Marker

    try:
        declared = metadata.requires("fucina") or []
    except metadata.PackageNotFoundError:  # It runs from a clone's `src`, without being installed.
        return ["--editable", f"{Path(__file__).parents[2]}[{extra}]"]
    parts = (each.partition(";") for each in declared)
    return [
        requirement.strip()
        for requirement, _, marker in parts
        if "extra" in marker and Marker(marker).evaluate({"extra": extra})
    ]


def _install_command(requirements: Sequence[str]) -> str:
    """The environments that uv and pipx make may have no pip."""
    python, wanted = _quoted(sys.executable), " ".join(map(_quoted, requirements))
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install {wanted}"
    if shutil.which("uv") or not importlib.util.find_spec("ensurepip"):
        return f"uv pip install --python {python} {wanted}"
    return f"{python} -m ensurepip && {python} -m pip install {wanted}"


def _quoted(word: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(word)
    return f'"{word}"' if set(word) & set(" <>=,&()[]") else word
