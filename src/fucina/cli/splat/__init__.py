"""`fucina splat`: train, score and draw Gaussian splats. Each command has a file."""

import typer

from fucina.cli.splat import demo, evaluate, render, train

app = typer.Typer(
    help="Train, score and draw Gaussian splats.", no_args_is_help=True, rich_markup_mode=None
)
app.command("train")(train.train_command)
app.command("eval")(evaluate.eval_command)
app.command("render")(render.render_command)
app.command("demo")(demo.demo_command)
