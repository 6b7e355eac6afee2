"""The server over time: clients that leave or stall, a full queue, faults, and several models."""

import itertools
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest

from fucina.errors import DeviceError, FormatError
from fucina.llm.server import answers, app, service
from fucina.llm.text.constraint import Vocabulary
from tests.llm.server.requests import SOUND
from tests.llm.server.rig import HELLO, PATIENCE, Gate, Puppet, serving, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"messages": HELLO, "ignore_eos": True}


@pytest.fixture
def puppet():
    return Puppet(queue=2)


@pytest.fixture
def server(puppet):
    with serving({"tiny": puppet}) as clients:
        yield clients


def answered(server, model="tiny", **fields):
    request = ENDLESS | {"model": model, "max_tokens": 3} | fields
    return server.http.post(CHAT, json=request).status_code == 200


def open_jobs(server):
    return len(server.server.service.jobs)


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_within_a_chunk_when_the_client_leaves_during_its_prompt(server, puppet, stream):
    puppet.before_step = gate = Gate()
    prompt = random.Random(0).choices(range(256), k=4000)
    with server.send(COMPLETIONS, {"prompt": prompt, "stream": stream}):
        gate.let_through(1)
        wait_until(lambda: gate.arrivals == 2)
    wait_until(lambda: not open_jobs(server))
    gate.open()
    wait_until(server.idle)
    assert gate.arrivals == 2
    assert server.status()["counts"]["read_tokens"] < len(prompt) / 2


def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(server, monkeypatch):
    monkeypatch.setattr(answers, "KEEP_ALIVE_SECONDS", 0.05)
    server.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
    request = ENDLESS | {"stream": True, "max_tokens": 300, "logprobs": True, "top_logprobs": 20}
    with server.send(CHAT, request) as stalled:
        wait_until(lambda: server.status()["counts"]["generated_tokens"] >= 300)
        assert answered(server)
        assert server.idle()
        monkeypatch.setattr(answers, "STALL_SECONDS", 0.1)
        wait_until(lambda: not server.server.server_state.tasks)
        received = stalled.makefile("rb").read()
    assert b"logprob" in received
    assert b"[DONE]" not in received


def test_a_quiet_stream_is_kept_alive(server, puppet, monkeypatch):
    monkeypatch.setattr(answers, "KEEP_ALIVE_SECONDS", 0.01)
    puppet.before_step = gate = Gate()
    request = {"messages": HELLO, "max_tokens": 1, "stream": True}
    with server.http.stream("POST", "/v1/messages", json=request) as response:
        lines = response.iter_lines()
        assert "event: ping" in lines
        gate.open()
        assert "event: message_stop" in lines


@pytest.mark.parametrize(
    ("owner", "name", "fields"),
    [
        (service, "refuse_vast", {"messages": [{"role": "user", "content": "a " * 2**20}]}),
        (Vocabulary, "compile", {"response_format": {"type": "json_object"}}),
    ],
    ids=["huge prompt", "costly schema"],
)
def test_costly_requests_wait_only_for_each_other(server, monkeypatch, owner, name, fields):
    real, begun, release = getattr(owner, name), threading.Event(), threading.Event()

    def held(first, *more):
        if not isinstance(first, str) or len(first) > 2**20:
            begun.set()
            assert release.wait(PATIENCE)
        return real(first, *more)

    monkeypatch.setattr(owner, name, held)
    request = ENDLESS | {"max_tokens": 1} | fields
    with ThreadPoolExecutor(9) as pool:
        costly = [pool.submit(server.http.post, CHAT, json=request) for _ in range(9)]
        try:
            assert begun.wait(PATIENCE)
            wait_until(lambda: server.server.service.open_requests == 9)
            assert answered(server)
        finally:
            release.set()
    expected = 400 if name == "refuse_vast" else 200
    assert {future.result().status_code for future in costly} == {expected}


def test_a_full_queue_answers_429(server, puppet):
    puppet.before_step = gate = Gate()
    runtime = server.server.service.models.residents["tiny"].runtime
    most = runtime._open.scheduler.roster.most_running
    with server.send(CHAT, ENDLESS | {"n": most + 2}):
        wait_until(lambda: gate.arrivals)
        with pytest.raises(openai.RateLimitError) as caught:
            server.openai.chat.completions.create(model="tiny", messages=HELLO, stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            server.anthropic.messages.create(model="tiny", messages=HELLO, max_tokens=1)
    gate.open()
    wait_until(server.idle)
    assert answered(server)


def test_a_device_fault_fails_the_open_requests_and_health(server, puppet):
    puppet.before_step = gate = Gate()
    request = {"model": "tiny", "messages": HELLO, "max_tokens": 999}
    client = server.openai
    with ThreadPoolExecutor() as pool:
        requests = [
            pool.submit(lambda: client.chat.completions.create(**request)),
            pool.submit(list, client.chat.completions.create(**request, stream=True)),
            pool.submit(list, client.responses.create(model="tiny", input="Hi", stream=True)),
            pool.submit(list, server.anthropic.messages.create(**request, stream=True)),
        ]
        wait_until(lambda: open_jobs(server) == len(requests) and gate.arrivals)

        def fail():
            raise DeviceError("It fell off the bus.")

        puppet.before_step = fail
        gate.open()
    for future in requests:
        with pytest.raises((openai.APIError, anthropic.APIError), match="fell off the bus"):
            future.result()
    health = server.http.get("/health")
    assert (health.status_code, health.json()) == (503, {"status": "failed"})
    assert server.http.post(CHAT, json=request).json()["error"]["code"] == "device_failed"
    assert "fell off the bus" in server.status()["error"]


def test_a_reply_that_outlasts_the_drain_is_told_so(server, puppet, monkeypatch):
    monkeypatch.setattr(app, "DRAIN_SECONDS", 0)
    puppet.before_step = gate = Gate()
    stream = server.openai.chat.completions.create(model="tiny", messages=HELLO, stream=True)
    server.server.should_exit = True
    try:
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    finally:
        gate.open()


def test_health_waits_for_the_first_model(puppet):
    puppet.before_step = gate = Gate()
    with serving({"tiny": puppet}, wait=False) as server, ThreadPoolExecutor() as pool:
        early = pool.submit(answered, server)
        health = server.http.get("/health")
        gate.open()
        assert (health.status_code, health.json()) == (503, {"status": "loading"})
        assert early.result()
        assert server.http.get("/health").status_code == 200


def test_nothing_is_compiled_or_recorded_once_health_is_ready(server, puppet, monkeypatch):
    late = []
    for name in ("compile", "record"):
        real = getattr(puppet.device, name)
        monkeypatch.setattr(puppet.device, name, lambda x, real=real: late.append(x) or real(x))
    for length, n in itertools.product((1, 3, 9, 20, 50, 100, 200, 900), (1, 2, 5, 9, 16)):
        request = {"prompt": [length + n & 255] * length, "n": n, "max_tokens": 2, "echo": True}
        request |= {"logprobs": 0} if n == 2 else {"temperature": 1, "presence_penalty": 1}
        server.http.post(COMPLETIONS, json=request).raise_for_status()
    for path, request in SOUND.items():
        server.http.post(path, json=request).raise_for_status()
    assert not late


def loaded(server):
    return {model["id"] for model in server.http.get("/status").json()["models"] if model["loaded"]}


def test_models_load_on_demand_and_the_least_recently_used_makes_room():
    puppets = {name: Puppet() for name in "abc"}
    with serving(puppets) as server:
        assert loaded(server) == {"a"}
        memory = server.status()["memory"]
    least = memory["weight_bytes"] + memory["scratch_bytes"] + memory["kv_planned_bytes"] // 16
    with serving(puppets, budget=int(2.5 * least)) as server:
        for name, expected in (("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc")):
            assert answered(server, name)
            assert loaded(server) == set(expected)
            memory = server.http.get("/status").json()["memory"]
            assert memory["planned_bytes"] <= memory["budget_bytes"]


def test_an_idle_model_is_freed_and_comes_back(puppet):
    with serving({"tiny": puppet}, unload_after=0.05) as server:
        wait_until(lambda: not loaded(server))
        assert server.http.get("/health").status_code == 200
        assert server.openai.models.retrieve("tiny").context_length == 4096
        puppet.before_step = lambda: time.sleep(0.02)
        assert answered(server, max_tokens=10)


def test_a_model_that_fails_to_load_spoils_no_other(puppet):
    def damaged(memory, shared):
        raise FormatError("It is cut off.")

    broken = SimpleNamespace(open=damaged)
    with serving({"tiny": puppet, "broken": broken}) as server:
        response = server.http.post(CHAT, json=ENDLESS | {"model": "broken"})
        assert response.status_code == 503
        assert "broken could not be loaded. It is cut off." in response.text
        assert answered(server)
        assert server.http.get("/health").status_code == 200
