"""The page: where each visitor stands, and the frames that they get.

viser's threads only carry messages. Whoever owns the device calls `draw`, so it needs no lock.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import viser

from fucina.device import Device
from fucina.errors import CapacityError, InputError
from fucina.progress import log
from fucina.splat.bearings import Bearings
from fucina.splat.camera import Camera
from fucina.splat.evaluation import BACKGROUNDS, over_background
from fucina.splat.renderer import Renderer
from fucina.splat.splats import Splats
from fucina.splat.viewer.server import PrivateServer

LARGEST_SIDE = 1920
IDLE_SECONDS = 0.02

_SMALLEST_SIDE = 320
_MOVING_SECONDS = 0.04  # Frames shrink until one takes about this long.
_SETTLING_SECONDS = 0.25  # After so long without a move, a frame of full size follows.
_CAMERA_COLOUR = (255, 140, 0)


@dataclass
class _Shown:
    """What a visitor was sent last."""

    state: tuple[float, ...] = ()
    since: float = 0
    is_full: bool = False
    edition: int = -1


class Stage:
    def __init__(self, renderer: Renderer, bearings: Bearings, title: str, port: int) -> None:
        self.server = server = PrivateServer(title, port)
        self.edition = 0
        """Raise it when the splats have changed."""
        self._renderer, self._bearings = renderer, bearings
        self._shown: dict[int, _Shown] = {}
        self._moving_side = 2.0 * _SMALLEST_SIDE

        server.gui.configure_theme(show_logo=False, show_share_button=False, control_width="large")
        server.scene.set_up_direction(bearings.up)
        first = server.initial_camera
        first.position, first.look_at, first.up = bearings.eye, bearings.centre, bearings.up
        first.fov = bearings.field_of_view
        first.near, first.far = bearings.distance / 100, bearings.distance * 1000
        self._background = server.gui.add_dropdown("Background", tuple(BACKGROUNDS))
        server.gui.add_button("Reset view").on_click(self._reset_view)
        log.info("The viewer is at %s", server.url)

    def close(self) -> None:
        self.server.stop()

    @property
    def level(self) -> float:
        return BACKGROUNDS.get(self._background.value, 1.0)

    def show_cameras(self, cameras: Sequence[Camera]) -> None:
        """Draw each as a pyramid. They are one set of lines, since there may be thousands."""
        lines = []
        for camera in cameras:
            frame = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (camera.width, camera.height)
            corners = camera.unproject(frame, 0.04 * self._bearings.distance)
            lines += [(camera.eye, corner) for corner in corners]
            lines += zip(corners, np.roll(corners, 1, axis=0), strict=True)
        drawn = self.server.scene.add_line_segments(
            "/cameras", np.array(lines), _CAMERA_COLOUR, thickness=1.5, thickness_units="screen"
        )
        switch = self.server.gui.add_checkbox("Cameras", True)
        switch.on_update(lambda _: setattr(drawn, "visible", switch.value))

    def draw(self, renews: bool = True) -> bool:
        """Send a frame to each visitor who lacks one, and tell whether any did.

        Unless it `renews`, a frame of an earlier edition will do.
        """
        clients = self.server.get_clients()
        self._shown = {key: self._shown.get(key, _Shown()) for key in clients}
        sent = [self._draw_for(clients[key], shown, renews) for key, shown in self._shown.items()]
        return any(sent)

    def _draw_for(self, client: viser.ClientHandle, shown: _Shown, renews: bool) -> bool:
        eye, now = client.camera, time.monotonic()
        state = (*eye.wxyz, *eye.position, eye.fov, eye.image_width, eye.image_height, self.level)
        is_stale = not shown.is_full or (renews and shown.edition != self.edition)
        if moves := state != shown.state:
            shown.state, shown.since = state, now
        elif now - shown.since < _SETTLING_SECONDS or not is_stale:
            return False
        shown.is_full, shown.edition = not moves, self.edition
        # A window may have no size, and a camera may stand inside too many splats.
        with suppress(InputError, CapacityError):
            camera = _camera_of(eye, self._moving_side if moves else LARGEST_SIDE)
            picture = over_background(self._renderer.render(camera), self.level)
            client.scene.set_background_image(picture, "jpeg", jpeg_quality=70 if moves else 92)
        if moves:
            side = self._moving_side * (_MOVING_SECONDS / (time.monotonic() - now + 1e-6)) ** 0.25
            self._moving_side = min(max(side, _SMALLEST_SIDE), LARGEST_SIDE)
        return True

    def _reset_view(self, event: viser.GuiEvent[viser.GuiButtonHandle]) -> None:
        if event.client:
            with event.client.atomic():
                eye, home = event.client.camera, self._bearings
                eye.position, eye.look_at, eye.up_direction = home.eye, home.centre, home.up


def _camera_of(eye: viser.CameraHandle, longest_side: float) -> Camera:
    pose = viser.transforms.SE3(np.concatenate([eye.wxyz, eye.position])).inverse().as_matrix()
    width, height = eye.image_width, eye.image_height
    focal = height / 2 / math.tan(max(eye.fov, 1e-3) / 2)
    return Camera(pose, focal, focal, width / 2, height / 2, width, height).within(longest_side)


def show(device: Device, splats: Splats, bearings: Bearings, title: str, port: int) -> None:
    """Serve until interrupted."""
    stage = Stage(Renderer(device, splats, LARGEST_SIDE, LARGEST_SIDE), bearings, title, port)
    try:
        stage.server.gui.add_markdown(f"{len(splats):,} splats")
        while True:
            if not stage.draw():
                time.sleep(IDLE_SECONDS)
    finally:
        stage.close()
