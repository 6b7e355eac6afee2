"""The front, over plain servers in threads. No Ray is involved."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fucina.errors import FucinaError
from fucina.llm.server import app, bodies
from fucina.llm.server.app import BaseServer
from fucina.llm.server.guards import Access
from tests.homes import own_home
from tests.llm.server.requests import SOUND, mutated
from tests.llm.server.rig import HELLO, Gate, Puppet, running, serving, wait_until

pytest.importorskip("aiohttp", reason="needs the ray extra")

from fucina.llm.server.replicas import front, link
from fucina.llm.server.replicas.routing import mark_of

CHAT = "/v1/chat/completions"
LONG = {"model": "tiny", "messages": HELLO, "max_tokens": 3000}


@contextmanager
def fronted(count):
    with ExitStack() as stack:
        puppets = [Puppet() for _ in range(count)]
        replicas = [
            stack.enter_context(serving({"tiny": p}, Access(api_key="inner"), mark=mark_of(i)))
            for i, p in enumerate(puppets)
        ]

        failures = []

        async def locate(index):
            if failures:
                raise failures.pop()
            return link.Address(replicas[index].url, 0, ["tiny"])

        backend = front.Front([partial(locate, index) for index in range(count)], "inner")
        clients = stack.enter_context(
            running(partial(BaseServer, backend, backend), Access(api_key="outer"))
        )
        clients.puppets, clients.replicas, clients.failures = puppets, replicas, failures
        yield clients


@pytest.fixture(scope="module")
def pair():
    with fronted(2) as clients:
        yield clients


@contextmanager
def held(*puppets):
    gates = [Gate() for _ in puppets]
    for puppet, gate in zip(puppets, gates, strict=True):
        puppet.before_step = gate
    try:
        yield gates
    finally:
        for gate in gates:
            gate.open()


def on_loop(replica, action):
    replica.server.servers[0].get_loop().call_soon_threadsafe(action)


def crash(replica):
    def drop():
        replica.server.servers[0].close()
        for connection in list(replica.server.server_state.connections):
            connection.transport.abort()

    on_loop(replica, drop)


def test_answers_and_refusals_are_those_of_a_plain_server(pair):
    compared = ("content-type", "vary", "cache-control", "www-authenticate")

    def seen(clients, method, path, content, headers):
        answer = clients.http.request(method, path, content=content, headers=headers)
        text = re.sub(
            r'[0-9a-f]{24}(r\d)?|"(created\w*|cache\w+|input_tokens)":[^,}]+', "", answer.text
        )
        if text.startswith(("data:", "event:")):  # How a stream is cut up depends on timing.
            text = text.split("\n\n")[-2][:20]
        return answer.status_code, [answer.headers.get(name) for name in compared], text

    chance = random.Random(0)
    sound = [(path, body | {"model": "tiny"}) for path, body in SOUND.items()]
    spoiled = [(path, mutated(body, chance)) for path, body in sound * 5]
    requests = [("POST", path, json.dumps(body), {}) for path, body in sound + spoiled]
    requests += [("POST", CHAT, "{", {}), ("POST", CHAT, '{"model": "other"}', {})]
    requests += [("GET", path, None, {}) for path in ("/v1/models", "/v1/models/a%3Fb%25", "/x")]
    requests += [("GET", "/x", None, {"anthropic-version": "1"}), ("POST", "/health", None, {})]
    requests += [("POST", CHAT, b" " * (bodies.MAX_BODY_BYTES + 1), {})]
    for header in ("host", "origin", "authorization"):
        requests.append(("GET", "/status", None, {header: "other.example"}))
    statuses = set()
    for request in requests:
        ours = seen(pair, *request)
        assert ours == seen(pair.replicas[0], *request)
        statuses.add(ours[0])
    assert statuses == {200, 400, 401, 403, 404, 405, 413}


def test_follow_ups_reach_the_replica_that_keeps_the_response(pair):
    create = partial(pair.openai.responses.create, model="tiny", max_output_tokens=2)
    firsts = [create(input=text) for text in ("anvil", "tongs")]
    assert {first.id[-2:] for first in firsts} == {"r0", "r1"}
    for first in firsts * 2:
        assert create(input="More", previous_response_id=first.id).id[-2:] == first.id[-2:]
        reference = {"type": "item_reference", "id": first.output[0].id}
        assert create(input=[*HELLO, reference, *HELLO]).id[-2:] == first.id[-2:]


def test_status_and_metrics_cover_every_replica(pair):
    status = pair.http.get("/status").json()
    assert [(model["id"], model["replica"]) for model in status["models"]] == [
        ("tiny", 0),
        ("tiny", 1),
    ]
    own = pair.replicas[0].http.get("/status").json()["memory"]
    assert status["memory"]["planned_bytes"] == 2 * own["planned_bytes"]
    families = {f.name: f for f in text_string_to_metric_families(pair.http.get("/metrics").text)}
    assert families["fucina_replicas_ready"].samples[0].value == 2
    assert [s.labels["replica"] for s in families["fucina_pool_tokens"].samples] == ["0", "1"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_replicas_work(pair, monkeypatch, stream):
    services = [replica.server.service for replica in pair.replicas]
    monkeypatch.setattr(Access, "check_key", lambda *_: None)
    with held(*pair.puppets):
        with pair.send(CHAT, LONG | {"stream": stream}):
            (job,) = wait_until(lambda: [job for service in services for job in service.jobs])
        wait_until(job.over.is_set)
    wait_until(lambda: job.replies[0].cancelled)


def test_a_lost_replica_ends_its_requests_in_each_apis_terms_and_sessions_go_on(
    tmp_path, monkeypatch
):
    own_home(monkeypatch, tmp_path / "home")
    monkeypatch.setattr("fucina.llm.sources.registry.source_of", lambda name: "tiny")
    with fronted(2) as server, ThreadPoolExecutor() as pool:
        server.http.post("/v1/sessions", json={"name": "notes"}).raise_for_status()
        turn = partial(server.http.post, "/v1/sessions/notes/chat/completions")
        turn(json=LONG | {"max_tokens": 2}).raise_for_status()
        assert ["Hello" in str(puppet.prompts) for puppet in server.puppets] == [True, False]
        server.http.post("/v1/completions", json={"prompt": "The other's turn", "max_tokens": 1})
        with held(server.puppets[0]):
            streams = [
                server.openai.chat.completions.create(**LONG, stream=True),
                server.anthropic.messages.create(**LONG, stream=True),
                server.openai.responses.create(model="tiny", input=HELLO, stream=True),
            ]
            whole = pool.submit(turn, json=LONG)
            wait_until(lambda: len(server.replicas[0].server.service.jobs) == 4)
            crash(server.replicas[0])
            for stream in streams:
                with pytest.raises((openai.APIError, anthropic.APIError), match="was lost"):
                    list(stream)
            assert whole.result().json()["error"]["code"] == "replica_lost"
        turn(json=LONG | {"max_tokens": 2}).raise_for_status()
        assert server.http.get("/v1/sessions/notes").json()["turns"] == 2
        assert server.http.get("/health").status_code == 200

        crash(server.replicas[1])
        wait_until(lambda: not server.replicas[1].server.servers[0].is_serving())
        assert turn(json=LONG).json()["error"]["code"] == "no_replica"
        assert server.http.get("/health").json() == {"status": "failed"}


def test_a_replica_that_keeps_failing_to_start_is_reported_once(monkeypatch):
    monkeypatch.setattr(front, "CHECK_SECONDS", 0.01)
    warnings = []
    monkeypatch.setattr(front.log, "warning", lambda text, *values: warnings.append(text % values))
    with fronted(1) as server:
        server.failures += [FucinaError("Its model is gone.")] * 3
        crash(server.replicas[0])
        wait_until(lambda: not server.failures)
    assert warnings[1:] == ["Replica 0 could not start again. Its model is gone."]


def test_a_silent_replica_is_given_up_and_taken_back_and_the_drain_ends(monkeypatch):
    monkeypatch.setattr(front, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(app, "DRAIN_SECONDS", 0)
    with fronted(1) as server, held(*server.puppets):
        stream, thaw = server.openai.chat.completions.create(**LONG, stream=True), threading.Event()
        with monkeypatch.context() as patch:
            patch.setattr(link, "SILENCE_SECONDS", 0.1)
            on_loop(server.replicas[0], thaw.wait)
            try:
                with pytest.raises(openai.APIError, match="was lost"):
                    list(stream)
            finally:
                thaw.set()
        wait_until(lambda: server.http.get("/health").is_success)
        stream = server.openai.chat.completions.create(**LONG, stream=True)
        server.server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
