"""The viewer during training: the splats so far, their curves, and a render beside its photo."""

import math
import time

import numpy as np
from viser import uplot

from fucina.device import Device
from fucina.device.buffer import Array
from fucina.splat.bearings import Bearings
from fucina.splat.evaluation import over_background, premultiply, psnr
from fucina.splat.renderer import Renderer
from fucina.splat.scenes import Scene, View
from fucina.splat.scenes.images import read_mask, read_pixels
from fucina.splat.training.trainer import Trainer
from fucina.splat.viewer.stage import IDLE_SECONDS, LARGEST_SIDE, Stage

SHARE = 0.04
"""Of the time, for the viewer. What it overspends it makes up for by waiting."""

_SAVED_SECONDS = 0.25  # Unspent time is kept up to this, so that a drag is answered at once.
_PANEL_SECONDS = 1.0
_PANEL_SIDE = 400
_MOST_POINTS = 500


class _Curve:
    def __init__(self, stage: Stage, title: str, colour: str) -> None:
        self._points: list[tuple[float, float]] = []
        self._plot = stage.server.gui.add_uplot(
            (np.zeros(0), np.zeros(0)),
            (uplot.Series(label="Step"), uplot.Series(label=title, stroke=colour, width=2)),
            title=title,
            scales={"x": uplot.Scale(time=False)},
            legend=uplot.Legend(show=False),
            aspect=2.4,
        )

    def add(self, step: int, value: float) -> None:
        if math.isfinite(value) and not (self._points and self._points[-1][0] == step):
            self._points.append((step, value))
            if len(self._points) > _MOST_POINTS:
                del self._points[1::2]
            self._plot.data = tuple(np.array(self._points).T.copy())


class _Photo:
    """A view at the panel's size."""

    def __init__(self, view: View) -> None:
        small = view.within(_PANEL_SIDE)
        self.view, self.camera = view, small.camera
        self.image, self.kept = premultiply(read_pixels(small)), read_mask(small)


class LiveView:
    """The trainer's thread lends it time through `look`."""

    def __init__(self, device: Device, trainer: Trainer, scene: Scene, port: int) -> None:
        self._trainer, self._views = trainer, scene.views("train")
        splats, cameras = trainer.model.splats(), [view.camera for view in self._views]
        # It starts with one splat, since `look` has it follow the trainer's own buffer.
        self._renderer = Renderer(device, splats.select([0]), LARGEST_SIDE, LARGEST_SIDE)
        unseen = scene.splits.get("val") or scene.splits.get("test")
        self._scored, self._compared = _Photo((unseen or self._views)[0]), _Photo(self._views[0])
        bearings = Bearings.of_cameras(cameras, splats.means)
        self.stage = stage = Stage(self._renderer, bearings, scene.path.name, port)
        stage.show_cameras(cameras)
        gui = stage.server.gui
        self._paused = gui.add_checkbox("Pause", False, hint="Gives the viewer the whole device.")
        self._status = gui.add_markdown("")
        self._loss = _Curve(stage, "Loss", "#d9480f")
        self._psnr = _Curve(
            stage, f"PSNR of one {'unseen' if unseen else 'training'} view", "#1971c2"
        )
        self._chosen = gui.add_slider("View", 1, max(len(self._views), 2), 1, 1)
        self._pair = gui.add_image(np.zeros((1, 2, 3), np.uint8), label="Render, and photograph")
        self._credit, self._looked_at = 0.0, time.monotonic()
        self._panel_at = self._reported_at = -math.inf

    def close(self) -> None:
        self.stage.close()

    def look(self, loss: float) -> bool:
        """Bring the page up to date, if it has the time for that. Tell whether it is paused."""
        start, model, stage = time.monotonic(), self._trainer.model, self.stage
        paused = bool(self._paused.value and stage.server.get_clients())
        self._credit = min(self._credit + SHARE * (start - self._looked_at), _SAVED_SECONDS)
        self._renderer.follow(model.parameters, model.count)
        if start - self._reported_at > _PANEL_SECONDS:  # It needs no device, so it never waits.
            self._reported_at = start
            self._report(loss)
        if paused or self._credit > 0:
            # Moving comes first: the rest waits until there is time to spare.
            has_spare = paused or self._credit > _SAVED_SECONDS / 4
            is_due = start - self._panel_at > _PANEL_SECONDS and self._trainer.step != stage.edition
            if has_spare and is_due:
                self._panel_at, stage.edition = start, self._trainer.step
                self._score()
            chosen = self._views[int(self._chosen.value - 1) % len(self._views)]
            if (has_spare and is_due) or chosen is not self._compared.view:
                self._compare(chosen)
            if not stage.draw(renews=has_spare) and paused:
                time.sleep(IDLE_SECONDS)
        self._looked_at = time.monotonic()
        self._credit -= 0 if paused else self._looked_at - start
        return paused

    def _report(self, loss: float) -> None:
        step, steps = self._trainer.step, self._trainer.schedule.settings.steps
        self._status.content = f"Step {step:,} of {steps:,}; {self._trainer.model.count:,} splats"
        self._loss.add(step, loss)

    def _score(self) -> None:
        if (kept := self._scored.kept).any():
            pictures = (picture[kept] for picture in self._pictures(self._scored))
            self._psnr.add(self._trainer.step, psnr(*pictures))

    def _compare(self, view: View) -> None:
        if view is not self._compared.view:
            self._compared = _Photo(view)
        self._pair.image = np.hstack(self._pictures(self._compared))

    def _pictures(self, photo: _Photo) -> list[Array]:
        images = self._renderer.render(photo.camera), photo.image
        return [over_background(image, self.stage.level) for image in images]
