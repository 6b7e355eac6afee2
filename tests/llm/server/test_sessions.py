"""/v1/sessions, on a tiny model whose sampled replies depend on all that came before."""

import errno
import os

import openai
import pytest

from fucina.llm.runtime.sessions import files
from fucina.llm.runtime.sessions.conversation import Conversation
from fucina.llm.sources import registry
from tests.homes import own_home
from tests.llm.server.rig import HELLO, Gate, Puppet, serving, wait_until
from tests.llm.text.dialects import FAMILIES, TOOLS

SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    return own_home(monkeypatch, tmp_path)


@pytest.fixture
def puppet():
    return Puppet("hermes")


@pytest.fixture
def server(puppet):
    with serving({"tiny": puppet}) as clients:
        yield clients


def post(server, path="", **body):
    return server.http.post(f"/v1/sessions{path}", json=body).raise_for_status().json()


def turn(server, name, messages=HELLO, **options):
    client = server.openai.with_options(base_url=f"{server.url}/v1/sessions/{name}")
    return client.chat.completions.create(model="tiny", messages=messages, **options)


def said(server, name):
    return turn(server, name).choices[0].message.content


def test_fork_rewind_and_restart_continue_as_the_session_would(puppet):
    with serving({"tiny": puppet}) as server:
        post(server, name="Zoë 1", system="Be brief.", **SAMPLED)
        first = said(server, "Zoë 1")
        for copy in ("fork", "later"):
            assert post(server, "/Zoë 1/fork", name=copy)["turns"] == 1
        second = turn(server, "Zoë 1")
        assert second.usage.prompt_tokens_details.cached_tokens > len("Be brief.Hello")
        second = second.choices[0].message.content
        assert second != first
        assert (
            "".join(c.choices[0].delta.content or "" for c in turn(server, "fork", stream=True))
            == second
        )
        contents = [message["content"] for message in post(server, "/fork/rewind")["messages"]]
        assert contents == ["Be brief.", "Hello", first]
        assert said(server, "fork") == second
        post(server, "/later/save")
    with serving({"tiny": puppet}) as server:
        restored = turn(server, "later")
        assert restored.choices[0].message.content == second
        assert restored.usage.prompt_tokens_details.cached_tokens > len("Be brief.Hello")
        assert server.http.delete("/v1/sessions/fork").json()["deleted"]
        listed = server.http.get("/v1/sessions").json()["data"]
        assert [(each["id"], each["turns"]) for each in listed] == [("Zoë 1", 2), ("later", 2)]


def test_a_tool_loop_in_a_session(server, puppet):
    name, tools = post(server)["id"], [tool.declaration() for tool in TOOLS]
    puppet.say(FAMILIES["hermes"].reply)
    message = turn(server, name, tools=tools).choices[0].message
    puppet.say("Wet.")
    turn(
        server,
        name,
        [{"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}],
    )
    assert FAMILIES["untaught"].reply in puppet.prompts[0]
    kept = server.http.get(f"/v1/sessions/{name}").json()["messages"]
    assert kept[1]["tool_calls"] == message.to_dict()["tool_calls"]
    assert (kept[1]["reasoning_content"], kept[3]["content"]) == ("Look it up.", "Wet.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_that_is_dropped_or_fails_changes_nothing(server, puppet, monkeypatch, stream):
    post(server, name="a", **SAMPLED)
    before = files.session_path("a").read_bytes()
    puppet.before_step = gate = Gate()
    with server.send("/v1/sessions/a/chat/completions", {"messages": HELLO, "stream": stream}):
        gate.let_through(3)
        wait_until(lambda: gate.arrivals == 4)
        with pytest.raises(openai.ConflictError, match="busy"):
            turn(server, "a")
        assert server.http.delete("/v1/sessions/a").status_code == 409
    wait_until(lambda: not server.server.service.claimed_sessions)
    gate.open()
    with pytest.raises(openai.BadRequestError, match="context holds"):
        turn(server, "a", [{"role": "user", "content": "a" * 5000}], stream=stream)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(openai.APIError, match=r"(?i)space|full"):
            list(turn(server, "a", stream=stream))
    assert files.session_path("a").read_bytes() == before
    post(server, name="b", **SAMPLED)
    assert said(server, "a") == said(server, "b")


def test_a_session_is_found_under_another_name_of_its_model(server):
    server.server.service.models.served["tiny"].origin = "/models/tiny.gguf"
    registry.register("short", registry.Entry("/models/tiny.gguf"))
    files.write_session("notes", "short", Conversation(), None)
    assert turn(server, "notes", max_tokens=1).model == "tiny"


def test_refusals(server, home):
    for name in ("../out", "a/b", "a\\b", "/tmp/a", "..", "", "nul", "a" * 61):
        assert server.http.post("/v1/sessions", json={"name": name}).status_code == 400
    for name in ("..%2Fout", "%2e%2e", "a%5Cb", "a%00"):
        assert server.http.get(f"/v1/sessions/{name}").status_code in (400, 404)
    assert server.http.post("/v1/sessions", json={"name": "a", "top_p": 2}).status_code == 400
    assert not list(home.rglob("*.json"))

    post(server, name="a")
    files.write_session("private", "/models/other.gguf", Conversation(), None)
    for method, path, body, status in (
        ("POST", "", {"name": "a"}, 409),
        ("POST", "/a/fork", {"name": "private"}, 409),
        ("POST", "/a/rewind", {"turns": 1}, 400),
        ("POST", "/a/chat/completions", {"messages": HELLO, "n": 2}, 400),
        ("POST", "/a/chat/completions", {"messages": HELLO, "model": "other"}, 400),
        ("POST", "/b/chat/completions", {"messages": HELLO}, 404),
        ("GET", "/private", None, 404),
        ("DELETE", "/private", None, 404),
    ):
        assert server.http.request(method, f"/v1/sessions{path}", json=body).status_code == status
    assert [each["id"] for each in server.http.get("/v1/sessions").json()["data"]] == ["a"]
