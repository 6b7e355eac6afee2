"""`fucina splat`: train, score, show and convert Gaussian splats. Each command has a file."""

from fucina.cli.options import new_group
from fucina.cli.splat import convert, demo, evaluate, render, sweep, train, view

app = new_group()
app.command("train")(train.train_command)
app.command("sweep")(sweep.sweep_command)
app.command("eval")(evaluate.eval_command)
app.command("render")(render.render_command)
app.command("view")(view.view_command)
app.command("convert")(convert.convert_command)
app.command("demo")(demo.demo_command)


@app.callback()
def _splat() -> None:
    """Train, score, show and convert Gaussian splats.

    The demo needs no download. It leaves a scene and its splats in fucina-demo, which the other
    commands' examples use.

    \b
    Example:
      fucina splat demo
    """
