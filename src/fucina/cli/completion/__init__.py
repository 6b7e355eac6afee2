"""`fucina completion`: scripts that make a shell ask fucina what the Tab key should offer.

typer's own completion is not used: it loads pydantic and rich at each Tab, cannot offer names and
files together, splits a name with a space in bash, and ignores the first Tab in zsh.
"""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from fucina.cli.completion.offers import SHELLS
from fucina.errors import InputError
from fucina.progress import log
from fucina.storage import atomic_write, data_dir


def completion_command(
    shell: Annotated[str, typer.Argument(metavar="SHELL", help="bash, zsh or fish.")],
    install: Annotated[
        bool, typer.Option("--install", help="Have each new shell load the script.")
    ] = False,
) -> None:
    """Print or install the script for Tab completion.

    \b
    Example:
      fucina completion bash --install
    """
    if shell not in SHELLS:
        raise InputError(f"There is no completion for {shell!r}. Choose {', '.join(SHELLS)}.")
    script = Path(__file__).with_name(f"fucina.{shell}")
    if install:
        log.info("New shells will complete fucina's commands, through %s.", _install(shell, script))
    else:
        typer.echo(script.read_text(encoding="utf-8"), nl=False)


def _install(shell: str, script: Path) -> Path:
    """Return the file that the shell reads. It gets a copy, which outlasts this environment."""
    if shell == "fish":
        folder = _folder("XDG_CONFIG_HOME", Path.home() / ".config") / "fish" / "completions"
        return _copy(script, folder)
    copy = shlex.quote(str(_copy(script, data_dir("completion").absolute())))
    line = os.fsencode(f"if [ -f {copy} ]; then source {copy}; fi")
    folder = _folder("ZDOTDIR", Path.home()) if shell == "zsh" else Path.home()
    startup = folder / f".{shell}rc"
    if not startup.exists() or line not in startup.read_bytes().splitlines():
        with startup.open("ab") as file:  # In place, since it is often a link into a repository.
            file.write(b"\n" + line + b"\n")
    return startup


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default)


def _copy(script: Path, folder: Path) -> Path:
    with atomic_write(folder / script.name) as file:
        file.write(script.read_bytes())
    return folder / script.name
