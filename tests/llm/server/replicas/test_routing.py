import json

import pytest

from fucina.llm.server.replicas import routing
from fucina.llm.server.replicas.routing import SLACK, Affinity, Router, affinity_of

CHAT = "/v1/chat/completions"
IDLE = {0: 0, 1: 0, 2: 0}


def of(path=CHAT, **body):
    return affinity_of(path, json.dumps(body).encode())


def chat(*texts):
    return of(messages=[{"role": "user", "content": text} for text in texts])


def test_conversations_spread_out_and_each_stays_where_it_began():
    router = Router()
    homes = [router.choose(chat(name), IDLE) for name in "abc"]
    assert sorted(homes) == [0, 1, 2]
    for name, home in zip("cab", [homes[2], *homes], strict=False):
        assert router.choose(chat(name, "reply", "more"), IDLE | {home: SLACK}) == home


def test_the_longest_prefix_wins_until_its_replica_is_too_busy():
    router, shared = Router(), "word " * 200
    first = router.choose(of(prompt=shared + "one" * 100), IDLE)
    second = router.choose(of(prompt=shared + "two" * 100), IDLE | {first: SLACK + 1})
    assert second != first
    assert router.choose(of(prompt=shared + "one" * 200), IDLE | {first: 2}) == first
    assert router.choose(of(prompt=shared + "two" * 200), IDLE | {second: 2}) == second
    assert router.choose(of(prompt=shared + "new"), IDLE | {first: 2, second: 1}) == second


def test_a_session_ignores_load_moves_when_it_must_and_then_stays():
    router = Router()
    home = router.choose(of("/v1/sessions", name="caf\u00e9"), IDLE)
    turn = affinity_of("/v1/sessions/cafe\u0301/chat/completions", b"{}")
    assert router.choose(turn, IDLE | {home: 100}) == home
    moved = router.choose(turn, {replica: 0 for replica in IDLE if replica != home})
    assert router.choose(turn, IDLE) == moved != home


def test_what_changes_with_every_request_is_no_part_of_a_prefix():
    def claude(number, **marks):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {number}\nBe brief."}]
        content = [{"type": "text", "text": "Hello", **marks}]
        return of("/v1/messages", system=system, messages=[{"role": "user", "content": content}])

    assert claude(1, cache_control={"type": "ephemeral"}) == claude(2) != Affinity()
    assert of(model="a", prompt="x").prefixes != of(model="b", prompt="x").prefixes


@pytest.mark.parametrize("content", [b"", b"[", b"[]", b'{"messages": 0}', b"[" * 9999, b"\xff"])
@pytest.mark.parametrize("path", [CHAT, "/v1/sessions", "/v1/sessions/.."])
def test_an_unreadable_request_is_left_for_a_replica_to_refuse(path, content):
    assert affinity_of(path, content) == Affinity()


def test_the_router_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(routing, "MAX_PREFIXES", 2)
    router = Router()
    assert [router.choose(chat(name), {0: 0}) for name in "abc"] == [0, 0, 0]
    assert [router.choose(chat(name), {0: 1, 1: 0}) for name in "ca"] == [0, 1]
    assert len(of(prompt="x" * 10**6).prefixes) == routing.MAX_BLOCKS
