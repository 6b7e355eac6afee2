"""`fucina serve --replicas` on a real Ray."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

import fucina
from fucina.llm.runtime.sessions.files import read_session
from tests.cluster.rig import (
    fucina_fails,
    is_alive,
    isolated,
    listeners_off_loopback,
    raylet_of,
    two_nodes,
)
from tests.homes import own_home
from tests.llm.server.rig import HELLO, PATIENCE, command, wait_until

CHAT = "/v1/chat/completions"
LONG = {"messages": HELLO, "max_tokens": 500, "ignore_eos": True, "stream": True}


@pytest.fixture(autouse=True)
def artifact(tmp_path, monkeypatch):
    """Made before the namespace is entered, so that the pytest inside need not import PyTorch."""
    own_home(monkeypatch, tmp_path / "home")
    if "FUCINA_TEST_ARTIFACT" not in os.environ:
        from tests.llm.checkpoints import tiny_checkpoint

        tiny_checkpoint("llama", tmp_path / "tiny", max_position_embeddings=4096)
        path = fucina.compile(tmp_path / "tiny", tmp_path / "tiny.gguf")
        monkeypatch.setenv("FUCINA_TEST_ARTIFACT", str(path))
    return os.environ["FUCINA_TEST_ARTIFACT"]


def replicas(server):
    return server.http.get("/status").json()["replicas"]


def turn(server, name, text):
    request = {"messages": [{"role": "user", "content": text}], "max_tokens": 8}
    answer = server.http.post(f"/v1/sessions/{name}/chat/completions", json=request)
    return answer.raise_for_status().json()["choices"][0]["message"]["content"]


def steps(server):
    return [model["counts"]["steps"] for model in server.http.get("/status").json()["models"]]


@pytest.mark.slow
@isolated
def test_on_two_nodes_a_killed_replica_costs_only_its_requests_in_flight(
    artifact, tmp_path, monkeypatch
):
    with (
        two_nodes(monkeypatch) as cluster,
        command(
            artifact, "--replicas", 2, "--ray", cluster.address, log=tmp_path / "log"
        ) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        pids = [replica["pid"] for replica in replicas(server)]
        assert len(set(map(raylet_of, pids))) == 2

        # Two sessions that draw alike, one on each replica.
        used = []
        for name in ("first", "second"):
            server.http.post("/v1/sessions", json={"name": name, "temperature": 1, "seed": 5})
            before = steps(server)
            for text in ("Iron", "Coal"):
                turn(server, name, text)
            used.append([now > then for now, then in zip(steps(server), before, strict=True)])
        assert used == [[True, False], [False, True]]

        numbers, stop, ended = itertools.count(), threading.Event(), []

        def client():
            while not stop.is_set():
                number = next(numbers)
                request = LONG | {"messages": [{"role": "user", "content": str(number)}]}
                ended.append((number, server.http.post(CHAT, json=request).text))

        clients = [pool.submit(client) for _ in range(6)]
        try:
            wait_until(lambda: len(ended) > 6 and all(r["open_requests"] for r in replicas(server)))
            os.kill(pids[0], signal.SIGKILL)
            wait_until(lambda: not is_alive(pids[0]))
            first_after = next(numbers)
            moved = turn(server, "first", "Fire")
            assert replicas(server)[0]["pid"] == pids[0]  # No successor could have taken that.
            assert moved == turn(server, "second", "Fire") != ""
            wait_until(lambda: sum(number > first_after for number, _ in ended) > 6)
        finally:
            stop.set()
        for each in clients:
            each.result()
        lost = {n: text for n, text in ended if '"finish_reason":"length"' not in text}
        assert 1 <= len(lost) <= len(clients)
        assert all(n < first_after and "replica_lost" in text for n, text in lost.items())
        print(f"{len(lost)} of {len(ended)} requests were lost.")
        assert server.http.get("/v1/sessions/first").json()["turns"] == 3

        wait_until(lambda: all(replica["ready"] for replica in replicas(server)))
        now = [replica["pid"] for replica in replicas(server)]
        assert (now[0] != pids[0], now[1]) == (True, pids[1])

        server.process.kill()  # Even so, it leaves nothing on the cluster.
        wait_until(lambda: not any(map(is_alive, now)))


@pytest.mark.slow
@isolated
def test_a_local_ray_keeps_to_loopback_drains_and_leaves_nothing(artifact, tmp_path):
    with command(
        artifact, "--replicas", 2, "--api-key", "k", log=tmp_path / "log", key="k"
    ) as server:
        started = psutil.Process(server.process.pid).children(recursive=True)
        assert listeners_off_loopback() == []
        assert not [p for p in started if is_alive(p.pid) and "dashboard.py" in str(p.cmdline())]
        for url in (server.url, replicas(server)[0]["url"]):
            assert httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401
        server.http.post("/v1/sessions", json={"name": "notes"}).raise_for_status()
        turn(server, "notes", "Iron")
        assert read_session("notes").conversation.turns
        with server.http.stream("POST", CHAT, json=LONG) as response:
            server.process.send_signal(signal.SIGTERM)
            assert b'"finish_reason":"length"' in response.read()
        assert server.process.wait(PATIENCE) == 0
        wait_until(lambda: not any(is_alive(process.pid) for process in started))
    notices = server.log.read_text()
    assert "Traceback" not in notices
    assert notices.count("context: 4,096 tokens") == notices.count("Serving") == 1


@pytest.mark.slow
@isolated
def test_replicas_that_cannot_start_say_why(tmp_path):
    (model := tmp_path / "broken.gguf").write_bytes(b"GGUF")
    assert "broken could not be loaded" in fucina_fails("serve", model, "--replicas", 1)
    if psutil.virtual_memory().total < 1024 * 150e6:
        assert "1024 replicas need over" in fucina_fails("serve", model, "--replicas", 1024)
