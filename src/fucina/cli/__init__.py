"""The `fucina` command. Its modules import the heavy parts only inside their commands."""

import io
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fucina.cli import (
    artifacts,
    bench,
    chat,
    check,
    completion,
    devices,
    models,
    quality,
    run,
    serve,
    sessions,
    splat,
    tuning,
)
from fucina.cli.completion import offers
from fucina.cli.options import new_group
from fucina.cli.output import print_lines, printable
from fucina.errors import FucinaError
from fucina.progress import log
from fucina.version import VERSION

app = new_group()
app.command("run")(run.run_command)
app.command("chat")(chat.chat_command)
app.command("serve")(serve.serve_command)
app.command("compile")(artifacts.compile_command)
app.command("inspect")(artifacts.inspect_command)
app.command("verify")(artifacts.verify_command)
app.command("eval")(quality.eval_command)
app.command("bench")(bench.bench_command)
app.command("check")(check.check_command)
app.command("profile")(tuning.profile_command)
app.command("ab")(tuning.ab_command)
app.command("audit")(tuning.audit_command)
app.command("devices")(devices.devices_command)
app.command("completion")(completion.completion_command)
app.add_typer(models.app, name="models")
app.add_typer(sessions.app, name="sessions")
app.add_typer(splat.app, name="splat")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fucina {VERSION}")
        raise typer.Exit


@app.callback()
def _fucina(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Run language models and train Gaussian splats, on native kernels.

    \b
    Examples:
      fucina run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
      fucina splat demo
    """


class _Notices(logging.Handler):
    """Writes to whatever stderr is at the time, which a progress bar replaces while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def main() -> None:
    """Run a command. A user's error becomes one message on stderr, and exit status 1."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The shell has closed it.
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    log.handlers = [_Notices()]
    log.setLevel(logging.INFO)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that lack a character.
    try:
        if line := os.environ.get(offers.LINE_VARIABLE):
            print_lines(offers.answer(typer.main.get_command(app), line))
            sys.exit(0)
        app(prog_name="fucina")
    except (FucinaError, OSError, MemoryError) as error:
        sys.exit(f"Error: {printable(str(error)) or 'Out of memory.'}")
