"""`fucina splat`: train, score, show and convert Gaussian splats. Each command has a file."""

import typer

from fucina.cli.splat import convert, demo, evaluate, render, sweep, train, view

app = typer.Typer(
    help="Train, score, show and convert Gaussian splats.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.command("train")(train.train_command)
app.command("sweep")(sweep.sweep_command)
app.command("eval")(evaluate.eval_command)
app.command("render")(render.render_command)
app.command("view")(view.view_command)
app.command("convert")(convert.convert_command)
app.command("demo")(demo.demo_command)
