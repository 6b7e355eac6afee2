"""`fucina models`: short names for models, and the disk that they take."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from fucina.cli.options import JsonOption, ModelArgument, QuantOption, RevisionOption, new_group
from fucina.cli.output import columns, print_json, print_lines, print_result
from fucina.errors import FucinaError
from fucina.progress import log
from fucina.sizes import format_bytes
from fucina.storage import cache_dir

app = new_group()

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="A model's short name.")]


@app.callback()
def _models() -> None:
    """Give models short names, and manage the caches.

    \b
    Example:
      fucina models add smol HuggingFaceTB/SmolLM2-135M-Instruct
    """


@app.command("add")
def add_command(
    name: Annotated[str, typer.Argument(metavar="NEW_NAME", help="The short name.")],
    model: ModelArgument,
    quant: QuantOption = None,
    revision: RevisionOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Reuse a name that is taken.")
    ] = False,
) -> None:
    """Give a model a short name.

    It checks that the model can run, and downloads no weights.

    \b
    Example:
      fucina models add smol HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from fucina.llm.naming import name_model
    from fucina.llm.sources import at_revision

    entry = name_model(name, str(at_revision(model, revision)), quant, overwrite)
    log.info("%s now stands for %s.", name, entry.source)


@app.command("list")
def list_command(as_json: JsonOption = False) -> None:
    """List the registered models.

    \b
    Example:
      fucina models list
    """
    from fucina.llm.sources import registry

    models = [_summary(name) for name in registry.entries()]
    if as_json:
        print_json(models)
    elif models:
        rows = [
            (m["name"], m["source"], m["quant"] or "", format_bytes(m["cached_bytes"]))
            for m in models
        ]
        print_lines(columns([("Name", "Source", "Quant", "Cached"), *rows]))
    else:
        log.info("No model is registered. `fucina models add NAME MODEL` registers one.")


@app.command("show")
def show_command(name: NameArgument, as_json: JsonOption = False) -> None:
    """Show what a name stands for, and its files in the caches.

    \b
    Example:
      fucina models show smol
    """
    from fucina.llm.artifact import inspect_model
    from fucina.llm.caches import files_of

    model = _summary(name)
    try:
        report = inspect_model(name)
        model |= {key: getattr(report, key) for key in ("architecture", "parameters", "problem")}
    except FucinaError as error:
        model |= {"architecture": None, "parameters": None, "problem": str(error)}
    files = [str(path) for path in files_of(name)]
    if as_json:
        print_json(model | {"files": files})
        return
    model["cached"] = format_bytes(model.pop("cached_bytes"))
    rows = [(key, f"{v:,}" if isinstance(v, int) else v) for key, v in model.items() if v]
    print_lines(columns(rows + [("file", path) for path in files]))


@app.command("remove")
def remove_command(name: NameArgument) -> None:
    """Forget a name. No file is deleted.

    \b
    Example:
      fucina models remove smol
    """
    from fucina.llm.sources import registry

    registry.unregister(name)
    log.info("%s is forgotten. `fucina models prune` frees what was cached for it.", name)


@app.command("disk")
def disk_command(as_json: JsonOption = False) -> None:
    """Show how much each cache holds.

    The hub's downloads are in a cache of its own: see `hf cache ls`.

    \b
    Example:
      fucina models disk
    """
    from fucina.llm.caches import CACHES, cached_files, size_of

    sizes = {cache: size_of(cached_files(cache)) for cache in CACHES}
    caches = {name: {"bytes": size, "folder": cache_dir(name)} for name, size in sizes.items()}
    rows = [(name, format_bytes(size), str(cache_dir(name))) for name, size in sizes.items()]
    print_result(
        as_json, caches, columns([*rows, ("total", format_bytes(sum(sizes.values())), "")])
    )


@app.command("prune")
def prune_command(
    everything: Annotated[
        bool, typer.Option("--all", help="Empty the caches, compiled kernels too.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the files.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete the cached files that no name or session uses.

    They are made again when they are needed. Your own files and the hub's cache are never touched.

    \b
    Example:
      fucina models prune --dry-run
    """
    from fucina.llm.caches import prunable, prune, size_of

    paths = prunable(everything)
    size, names = size_of(paths), [str(path) for path in paths]
    if not dry_run:
        prune(paths)
    if as_json:
        print_json({"bytes": size, "files": names, "deleted": not dry_run})
    elif dry_run:
        print_lines([*names, f"Would free {format_bytes(size)}."])
    else:
        print_lines([f"Freed {format_bytes(size)}."])


def _summary(name: str) -> dict[str, Any]:
    from fucina.llm.caches import files_of, size_of
    from fucina.llm.sources import registry

    return {"name": name, **asdict(registry.require(name)), "cached_bytes": size_of(files_of(name))}
