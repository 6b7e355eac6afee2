"""Starting and joining Ray, and the checks of its nodes."""

import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from fucina.cluster import workers
from fucina.cluster.connection import connected
from fucina.errors import FucinaError, InputError, UnsupportedError
from tests.cluster.rig import fucina_fails, is_alive, isolated, two_nodes
from tests.homes import own_home


@pytest.fixture
def model(tmp_path):
    """Never loaded: each command is to end before that."""
    (path := tmp_path / "model.gguf").write_bytes(b"GGUF")
    return path


@pytest.mark.parametrize(
    ("address", "message"), [("local", "ray[serve]"), ("head:6379", "the ray extra")]
)
def test_without_ray_the_error_names_the_extra(monkeypatch, address, message):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UnsupportedError, match=re.escape(message)), connected(address):
        pass


@pytest.mark.slow
@isolated
def test_an_address_that_is_not_rays_is_refused(model, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    assert "takes the head's HOST:PORT" in fucina_fails("serve", model, "--ray", "ray://head:9")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"Could not join Ray at {address}" in fucina_fails("serve", model, "--ray", address)
    assert "Connection refused" in fucina_fails("serve", model, "--ray", address)


@pytest.mark.slow
@isolated
def test_a_start_that_fails_is_one_error_and_leaves_no_process(monkeypatch):
    started = []

    def init(*_, **__):
        started.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]))
        raise Exception("The node timed out.")

    monkeypatch.setattr("ray.init", init)
    with pytest.raises(FucinaError, match="Could not start Ray: The node"), connected("local"):
        pass
    assert started[0].wait() == -signal.SIGKILL


@pytest.mark.slow
@isolated
def test_a_start_that_is_stopped_leaves_no_process(model):
    serve = psutil.Popen([sys.executable, "-m", "fucina", "serve", model, "--replicas", "1"])
    while not any("agent" in str(p.info).lower() for p in psutil.process_iter(["name"])):
        assert serve.poll() is None
    started = serve.children(recursive=True)
    serve.terminate()
    serve.wait()
    psutil.wait_procs(started, timeout=10)
    assert [process for process in started if is_alive(process.pid)] == []


@pytest.mark.slow
@isolated
def test_sigterm_before_it_serves_is_a_quiet_stop(model):
    words = [sys.executable, "-m", "fucina", "serve", model, "--replicas", "1"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as serve:
        assert any(line.startswith("Replicas: 1") for line in serve.stderr)
        serve.terminate()
        assert "SIGTERM received" not in serve.stderr.read()
    assert serve.returncode == 130


@pytest.mark.slow
@isolated
def test_a_node_that_lacks_a_folder_an_input_or_the_release_is_named(model, tmp_path, monkeypatch):
    hidden = own_home(monkeypatch, tmp_path / "hidden")
    (scene := hidden / "scene").mkdir()
    (unseen := hidden / "model.gguf").write_bytes(b"GGUF")
    with two_nodes(monkeypatch, hidden) as cluster:

        def refusal(*words):
            return fucina_fails(*words, "--ray", cluster.address).removeprefix("Error: The node ")

        assert "with this one. Set FUCINA_HOME" in refusal("serve", model)
        assert f"not share {hidden}/out" in refusal("splat", "sweep", scene, "-o", hidden / "out")
        own_home(monkeypatch, tmp_path / "home")
        assert f"127.0.0.1 has no {unseen}" in refusal("serve", unseen)
        assert f"127.0.0.1 has no {scene}" in refusal("splat", "sweep", scene, "-o", tmp_path)
        monkeypatch.setattr(workers, "VERSION", "99.0")
        with connected(cluster.address) as nodes, pytest.raises(InputError, match="Install 99"):
            workers.require_alike(nodes, [], model, "--output")
