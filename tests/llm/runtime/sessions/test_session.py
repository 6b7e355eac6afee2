import gc
import math

import numpy as np
import pytest

from fucina.errors import ConflictError, ContextError, InputError, NumericalError

SHORT = {"max_tokens": 6, "ignore_eos": True}
WARM = SHORT | {"temperature": 1.0}


def state(session):
    return session._conversation


def test_a_turn_is_the_reply_to_the_whole_conversation_and_reads_only_what_is_new(load):
    model = load()
    session = model.session("a")
    session.configure(system="The rules.", **SHORT)
    first = session.send("Hello")
    asked = [*session.messages, {"role": "user", "content": "France?"}]
    second = session.send("France?")
    assert [m["role"] for m in asked] == ["system", "user", "assistant", "user"]
    assert asked[2]["content"] == first.text
    assert second.token_ids == load().generate(asked, **SHORT).token_ids
    assert second.cached_tokens >= first.prompt_tokens
    assert session.token_ids == model.tokenizer.encode_chat(asked) + second.token_ids
    assert (session.turns, model.session("a"), model.session("b").messages) == (2, session, [])


def test_a_turn_that_fails_or_is_cancelled_leaves_the_session_as_it_was(load):
    session, twin = (load().session("a") for _ in range(2))
    for each in (session, twin):
        each.configure(seed=1, **WARM)
        each.send("Hello")
    before = state(session)
    with pytest.raises(ContextError):
        session.send("iron " * 500)
    with pytest.raises(NumericalError):
        session.send("Hi", logit_bias=dict.fromkeys(range(384), -math.inf))
    with session.stream("Hi", max_tokens=50, seed=9) as stream:
        next(stream)
    session.stream("Hi").close()
    next(session.stream("Hi", max_tokens=50))  # Dropped, and never closed.
    gc.collect()
    assert state(session) == before
    assert "".join(session.stream("Again")) == twin.send("Again").text
    assert state(session) == state(twin)


def test_a_session_takes_one_turn_at_a_time(load):
    session = load().session("a")
    session.send("Hello", **SHORT)
    stream = session.stream("Hi", **SHORT)
    for change in (lambda: session.send("Hi"), session.rewind, session.configure, session.restore):
        with pytest.raises(ConflictError, match="is in a turn"):
            change()
    assert session.fork("b").turns == 1
    list(stream)
    assert (session.turns, stream.result.finish_reason) == (2, "length")


def test_a_fork_shares_pages_and_continues_with_the_same_bits(load):
    model = load()
    session = model.session("a")
    session.configure(**WARM)
    first = session.send("The smith heats the iron in the forge. " * 3)
    used = model._runtime.status()["pool_tokens_used"]
    fork = session.fork("b")
    assert model._runtime.status()["pool_tokens_used"] == used
    forked = fork.send("Again")
    assert session.turns == 1
    assert forked.cached_tokens >= first.prompt_tokens
    assert forked.token_ids == session.send("Again").token_ids != first.token_ids
    with pytest.raises(ConflictError, match="already a session named 'b'"):
        session.fork("b")


def test_rewinding_undoes_messages_tokens_and_random_numbers(load):
    session = load().session("a")
    session.configure(**WARM)
    states, replies = [state(session)], []
    for text in ("one", "two", "three"):
        replies.append(session.send(text, seed=5 if text == "two" else None).token_ids)
        states.append(state(session))
    session.rewind()
    assert state(session) == states[2]
    assert session.send("three").token_ids == replies[2]
    session.rewind(np.int64(3))
    assert state(session) == states[0]
    for turns in (1, -1, "1"):
        with pytest.raises(InputError, match="has 0 turns, so it cannot go back"):
            session.rewind(turns)


def test_options_come_from_the_turn_then_the_session_then_the_model(load):
    session = load().session("a")
    session.configure(logit_bias={np.int64(9): 99, 8: -math.inf}, **SHORT)
    assert session.send("Hi", max_tokens=2).token_ids == [9] * 2
    assert session.send("Hi", max_tokens=None).token_ids == [9] * 6
    session.configure(logit_bias=None)
    assert session.send("Hi").token_ids != [9] * 6


def test_what_a_caller_holds_is_not_the_sessions_own(load):
    session, given = load().session("a"), [{"role": "user", "content": "Hi"}]
    session.send(given, **SHORT)
    given[0]["content"] = session.messages[0]["content"] = "changed"
    assert session.messages[0]["content"] == "Hi"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.send([]), "takes text or a list of messages"),
        (lambda s: s.send([1, 2]), r"messages\[0\] must be"),
        (lambda s: s.send([{"role": "user", "content": b"x"}]), "not a JSON value"),
        (lambda s: s.send("\ud800"), "not Unicode text. Give it as UTF-8"),
        (lambda s: s.send("Hi", temprature=1), "no option named"),
        (lambda s: s.configure(system=5), "is text"),
        (lambda s: s.configure(top_p=2), "top_p"),
        (lambda s: s.restore(), "has not been saved"),
    ],
)
def test_bad_input_changes_nothing(load, change, message):
    session = load().session("a")
    before = state(session)
    with pytest.raises(InputError, match=message):
        change(session)
    assert state(session) == before
