"""`fucina splat sweep`: train and score scenes × variants × seeds."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fucina.cli.options import DeviceOption, JsonOption, ThreadsOption, expand_home
from fucina.cli.output import columns, print_json, print_lines
from fucina.cli.splat.options import (
    BackgroundOption,
    MaxSplatsOption,
    OutputOption,
    ResolutionOption,
)
from fucina.errors import FucinaError
from fucina.progress import log

if TYPE_CHECKING:
    from fucina.splat.sweep.summary import Row

_HEADINGS = ("Scene", "Variant", "Runs", "PSNR", "SSIM", "Splats", "Seconds")
_CHANGES = ("Compared", "PSNR", "SSIM", "Splats", "Time")


def sweep_command(
    scenes: Annotated[list[Path], typer.Argument(metavar="SCENE", help="Posed scenes.")],
    output: OutputOption = Path("sweep"),
    variants: Annotated[
        list[str] | None,
        typer.Option(
            "--variant",
            metavar="CHANGE,...",
            help="One way to train: default, or any of steps=N, max-splats=N, max-resolution=N, "
            "exposure, antialias, STAGE=NAME and STAGE=FILE. May be repeated.",
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, metavar="N", help="Train each with so many seeds.")
    ] = 1,
    steps: Annotated[
        int, typer.Option(metavar="N", help="How long to train. All schedules scale with it.")
    ] = 30_000,
    max_splats: MaxSplatsOption = None,
    max_resolution: ResolutionOption = None,
    background: BackgroundOption = "white",
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", callback=expand_home, help="An earlier sweep's folder, to compare with."
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the sweep in --output, or add to it.")
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(metavar="CLUSTER", help="Train as tasks of Ray: HOST:PORT, auto or local."),
    ] = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train scenes in several ways, and tabulate their scores.

    \b
    Example:
      fucina splat sweep fucina-demo/demo-scene --steps 300 \\
        --variant default --variant antialias --seeds 2
    """
    from fucina.splat.evaluation import background_level
    from fucina.splat.scenes import require_resolution
    from fucina.splat.sweep.in_turn import in_turn
    from fucina.splat.sweep.ledger import ledger_fields, read_ledger
    from fucina.splat.sweep.on_ray import on_ray
    from fucina.splat.sweep.plan import Setup, plan_runs
    from fucina.splat.sweep.run import sweep
    from fucina.splat.sweep.summary import differences, summarise
    from fucina.splat.sweep.work import Workplace

    background_level(background)
    base = Setup(steps, max_splats, require_resolution(max_resolution), background=background)
    runs = plan_runs(scenes, variants or (), seeds, base)
    earlier = [] if against is None else read_ledger(against)
    known = [] if against is None else differences(runs, earlier)
    for difference in known:
        log.warning("%s %s.", against, difference)
    runner = in_turn if ray is None else partial(on_ray, ray)
    entries = sweep(runs, Workplace(output.absolute(), device, threads), runner, resume)
    if against is not None:  # The entries know the views of a scene that has gone.
        for difference in differences([entry.run for entry in entries], earlier):
            if difference not in known:
                log.warning("%s %s.", against, difference)
    rows = summarise(entries, earlier)
    if as_json:
        print_json(ledger_fields(entries) | {"table": list(map(asdict, rows))})
    else:
        headings = _HEADINGS if against is None else _HEADINGS + _CHANGES
        print_lines(columns([headings, *(_cells(row)[: len(headings)] for row in rows)]))
    if failed := sum(entry.score is None for entry in entries):
        raise FucinaError(f"{failed} of {len(entries)} runs failed. --resume tries them again.")


def _cells(row: "Row") -> list[str]:
    cells = [row.scene or "(mean)", row.variant, f"{row.scored}/{row.runs}"]
    if figures := row.figures:
        spread = "" if row.psnr_deviation is None else f" ± {row.psnr_deviation:.2f}"
        cells += [f"{figures.psnr:.2f}{spread}", f"{figures.ssim:.4f}", f"{figures.splats:,.0f}"]
        cells.append(f"{figures.seconds:.1f}{'+' * figures.resumed}")
    if change := row.change:
        cells += [str(change.runs), f"{change.psnr:+.2f}", f"{change.ssim:+.4f}"]
        cells += [f"{ratio:.2f}×" for ratio in (change.splats_ratio, change.seconds_ratio) if ratio]
    return cells + ["-"] * (len(_HEADINGS + _CHANGES) - len(cells))
