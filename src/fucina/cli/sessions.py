"""`fucina sessions`: work on saved sessions, without loading a model."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fucina.cli.options import JsonOption, new_group
from fucina.cli.output import columns, print_json, print_lines, printable
from fucina.errors import FucinaError, InputError
from fucina.progress import log

if TYPE_CHECKING:
    from fucina.llm.runtime.sessions.files import Saved

app = new_group()

NameArgument = Annotated[str, typer.Argument(metavar="SESSION", help="A saved session.")]


@app.callback()
def _sessions() -> None:
    """List, show, fork, rewind and remove saved sessions.

    `fucina chat MODEL --session NAME` starts one.

    \b
    Example:
      fucina sessions list
    """


@app.command("list")
def list_command(as_json: JsonOption = False) -> None:
    """List the saved sessions.

    \b
    Example:
      fucina sessions list
    """
    from fucina.llm.runtime.sessions import files

    rows = []
    for name in files.saved_names():
        try:
            rows.append(_summary(name, _saved(name)))
        except FucinaError as error:
            log.warning("%s", error)
    if as_json:
        print_json(rows)
    elif rows:
        heading = ("Name", "Model", "Turns", "Tokens", "Saved")
        print_lines(columns([heading, *([str(value) for value in row.values()] for row in rows)]))
    else:
        log.info("No session is saved. `fucina chat MODEL --session NAME` starts one.")


@app.command("show")
def show_command(name: NameArgument, as_json: JsonOption = False) -> None:
    """Print a session's messages.

    \b
    Example:
      fucina sessions show notes
    """
    saved = _saved(name)
    messages = saved.conversation.all_messages()
    if as_json:
        print_json(_summary(name, saved) | {"messages": messages})
        return
    for message in messages:
        calls = message.get("tool_calls")
        parts = [message.get("content"), json.dumps(calls, ensure_ascii=False) if calls else None]
        text = "\n".join(str(part) for part in parts if part)
        typer.echo(printable(f"{message.get('role')}: {text}\n"))


@app.command("fork")
def fork_command(
    name: NameArgument,
    new_name: Annotated[str, typer.Argument(metavar="NEW_NAME", help="The copy's name.")],
) -> None:
    """Copy a session under a new name.

    \b
    Example:
      fucina sessions fork notes idea
    """
    from fucina.llm.runtime.sessions import files

    files.fork_session(name, _saved(name), new_name)


@app.command("rewind")
def rewind_command(
    name: NameArgument,
    turns: Annotated[int, typer.Option(metavar="N", help="How many turns to undo.")] = 1,
) -> None:
    """Undo a session's last turns.

    \b
    Example:
      fucina sessions rewind notes --turns 1
    """
    from fucina.llm.runtime.sessions import files

    saved = _saved(name)
    files.write_session(name, saved.model, saved.conversation.rewound(turns), saved.revision)


@app.command("remove")
def remove_command(name: NameArgument) -> None:
    """Delete a session.

    \b
    Example:
      fucina sessions remove notes
    """
    from fucina.llm.runtime.sessions import files

    if not files.remove_session(name):
        raise _missing(name)


def _saved(name: str) -> "Saved":
    from fucina.llm.runtime.sessions import files

    if (saved := files.read_session(name)) is None:
        raise _missing(name)
    return saved


def _missing(name: str) -> InputError:
    return InputError(f"No session is saved as {name!r}. `fucina sessions list` names them.")


def _summary(name: str, saved: "Saved") -> dict[str, Any]:
    return {
        "name": name,
        "model": saved.model,
        "turns": len(saved.conversation.turns),
        "tokens": len(saved.conversation.tokens),
        "saved_at": saved.saved_at,
    }
