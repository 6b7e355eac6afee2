"""The loss of a scene with masks, or with an exposure for each photograph."""

from typing import NamedTuple

import numpy as np

from fucina.device import Buffer, Launch
from fucina.splat.kernels import contracts
from fucina.splat.kernels.canvas import Canvas
from fucina.splat.kernels.launcher import over_blocks, over_items


class Exposures(NamedTuple):
    exposures: Buffer
    """An `EXPOSURE` for each view."""
    visits: Buffer
    """A `VISIT` for each step of the plan."""


def adjusted_loss(
    canvas: Canvas, targets: Buffer, masks: Buffer | None, exposures: Exposures | None
) -> list[Launch]:
    """Return `Canvas.loss` between the launches that apply masks and exposures, and fit those."""
    if masks is None and exposures is None:
        return canvas.loss(targets)
    kernel, rows = canvas.launcher.kernel, canvas.image.shape[1]
    switches = {"MASKED": masks is not None, "EXPOSED": exposures is not None}
    row_sums = canvas.memory.allocate((rows, 3), np.float32) if exposures else None
    records = {
        "step": canvas.step,
        "state": canvas.state,
        **(exposures._asdict() if exposures else {}),
    }
    common = {**records, "image": canvas.image, "masks": masks}
    launches = [
        over_blocks(
            kernel(contracts.ADJUST, **switches),
            rows,
            **common,
            targets=targets,
            adjusted=canvas.adjusted,
        ),
        *canvas.loss(targets, canvas.adjusted),
        over_blocks(
            kernel(contracts.ADJUST_BACKWARD, **switches),
            rows,
            **common,
            image_gradient=canvas.image_gradient,
            row_sums=row_sums,
        ),
    ]
    if exposures:
        launches.append(over_items(kernel(contracts.FIT_EXPOSURE), 3, **records, row_sums=row_sums))
    return launches
