"""The viewer in headless Chromium, against the real command."""

import io
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest
import viser
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from websockets.exceptions import ConnectionClosed, InvalidHandshake
from websockets.sync.client import connect

from fucina.errors import InputError
from fucina.splat import train
from fucina.splat.evaluation import over_background
from fucina.splat.formats import load_with_bearings
from fucina.splat.renderer import Renderer
from fucina.splat.training.recipe import Settings
from fucina.splat.training.trainer import Snapshot, Trainer
from fucina.splat.viewer import live
from fucina.splat.viewer.server import PrivateServer
from tests.tools import missing

WIDTH, HEIGHT = 1000, 400
BESIDE_THE_PANEL = np.s_[:, :600]
PATIENCE = 90


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        missing("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        flags = ["--enable-unsafe-swiftshader"]
        with playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
            page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
            page.set_default_timeout(1000 * PATIENCE)
            expect.set_options(timeout=1000 * PATIENCE)
            yield page


@contextmanager
def serving(*words):
    """Yield a command's process, and the address of its viewer."""
    command = [sys.executable, "-m", "fucina", "splat", *map(str, words), "--port", "0"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [*command, "--device", "cpu", "--threads", "1"],
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
    ) as process:
        watchdog = threading.Timer(5 * PATIENCE, process.kill)  # It ends any read of its stderr.
        watchdog.start()
        try:
            yield process, next(line.split()[-1] for line in process.stderr if "http://" in line)
        finally:
            watchdog.cancel()
            process.kill()


def wait_for_picture(page, accepts):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        if accepts(np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), float)):
            return
    pytest.fail("the page never showed the picture")


def test_the_browser_shows_our_frames_and_steers(small_scene, cpu, tmp_path, page):
    path = tmp_path / "<b>bold & plain.ply"
    result = train(small_scene, tmp_path, steps=200, device="cpu").path
    splats, bearings = load_with_bearings(result)
    for ending in ("", ".fucina.json"):
        shutil.copy(f"{result}{ending}", f"{path}{ending}")
    frame = Renderer(cpu, splats, WIDTH, HEIGHT).render(bearings.camera(WIDTH, HEIGHT))
    expected = over_background(frame, 1)[BESIDE_THE_PANEL]
    shows = frame[BESIDE_THE_PANEL][..., 3] > 0.5

    def error(picture):
        return np.abs(picture[BESIDE_THE_PANEL] - expected)[shows].mean()

    with serving("view", path) as (process, address):
        listening = [c.laddr.ip for c in psutil.Process(process.pid).net_connections()]
        assert listening == ["127.0.0.1"]
        page.goto(address)
        wait_for_picture(page, lambda picture: error(picture) < 4)
        expect(page.get_by_text(path.name, exact=True)).to_be_visible()
        page.mouse.move(450, 200)
        page.mouse.down()
        page.mouse.move(330, 200)
        page.mouse.up()
        wait_for_picture(page, lambda picture: error(picture) > 20)
        page.get_by_role("button", name="Reset view").click()
        wait_for_picture(page, lambda picture: error(picture) < 4)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0


def test_training_shows_live_and_pauses(small_scene, tmp_path, page):
    words = ("train", small_scene, "-o", tmp_path, "--view", "--steps", 10**6)
    with serving(*words) as (run, address):
        page.goto(address)
        status = page.get_by_text(re.compile(r"Step [\d,]+ of 1,000,000"))
        expect(status).not_to_have_text(status.inner_text())
        page.get_by_role("checkbox", name="Pause").click()
        for label in ("Loss", "PSNR of one unseen view", "Render, and photograph"):
            expect(page.get_by_text(label, exact=True)).to_be_attached()

        def has_scene_and_cameras(picture):
            beside = picture[BESIDE_THE_PANEL]
            is_orange = np.abs(beside - (255, 140, 0)).max(axis=2) < 70
            return (beside.max(axis=2) < 200).mean() > 0.05 and is_orange.sum() > 10

        wait_for_picture(page, has_scene_and_cameras)
        run.send_signal(signal.SIGINT)
        assert "--resume" in run.stderr.read()
    assert (tmp_path / "checkpoint.npz").exists()


def test_no_page_but_its_own_may_watch(caplog):
    server = PrivateServer("caf\udce9.ply", 0)  # A name in Latin-1 must not stop its messages.

    def is_served(host, origin):
        """The socket is always this server's: the names are only headers."""
        options = {"origin": origin, "subprotocols": [f"viser-v{viser.__version__}"]}
        with closing(socket.create_connection(("127.0.0.1", server.get_port()))) as sock:
            try:
                with connect(f"ws://{host}", sock=sock, **options) as client:
                    return bool(client.recv(PATIENCE))
            except (ConnectionClosed, ConnectionError, InvalidHandshake):
                return False

    try:
        own, forwarded, rebound = server.url.removeprefix("http://"), "localhost:9", "page.test:9"
        assert is_served(own, server.url)
        assert is_served(forwarded, f"http://{forwarded}")
        for origin in ("https://page.test", "http://127.0.0.1:9", "null", None):
            assert not is_served(own, origin)
        assert not is_served(rebound, f"http://{rebound}")
        assert is_served(own, server.url)
    finally:
        server.stop()
    assert caplog.text.count("Refused a page from") == 1


def test_a_port_that_is_taken_gives_way_to_a_later_one_if_there_is_any(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = PrivateServer("", port)
        server.stop()
        assert server.get_port() > port
        monkeypatch.setattr("fucina.splat.viewer.server.LAST_PORT", port)
        with pytest.raises(InputError, match=f"No port from {port} on is free"):
            PrivateServer("", port)


def test_the_loss_is_charted_while_frames_wait_for_their_share_of_time(cpu, scene, monkeypatch):
    monkeypatch.setattr(live, "SHARE", 0)
    monkeypatch.setattr(live, "_PANEL_SECONDS", -1)
    views = scene.views("train")
    trainer = Trainer(cpu, views, Snapshot.at_start(views, scene.points, Settings(100)))
    with closing(live.LiveView(cpu, trainer, scene, 0)) as view:
        for steps, loss in ((1, 0.5), (2, 0.25), (0, 0.25)):
            trainer.advance(steps)
            view.look(loss)
        np.testing.assert_array_equal(view._loss._plot.data, [(1, 3), (0.5, 0.25)])
        assert not view._psnr._points


def test_the_viewer_changes_no_result(small_scene, tmp_path):
    options = {"steps": 60, "device": "cpu"}
    watched = train(small_scene, tmp_path / "watched", view=True, port=0, **options)
    assert watched.path.read_bytes() == train(small_scene, tmp_path, **options).path.read_bytes()
