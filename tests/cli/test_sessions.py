import json

import pytest

import fucina
from fucina.llm.runtime.sessions import files
from fucina.llm.runtime.sessions.conversation import Conversation

pytestmark = pytest.mark.usefixtures("home")
SHORT = ("--max-tokens", 4, "--device", "cpu", "--threads", 1)


def messages(command, name):
    return json.loads(command("sessions", "show", name, "--json")[1])["messages"]


def test_a_piped_chat_is_saved_and_goes_on_where_it_stopped(command, artifact):
    lines = "\ufeffHello\r\n\r\n/usr/bin?\r\n//help\r\n".encode()
    status, out, _ = command("chat", artifact, "--session", "a", *SHORT, stdin=lines)
    first = messages(command, "a")
    assert [message["content"] for message in first[::2]] == ["Hello", "/usr/bin?", "/help"]
    assert (status, out) == (0, "".join(message["content"] + "\n" for message in first[1::2]))
    _, out, err = command("chat", artifact, "--session", "a", *SHORT[2:], stdin=b"More\n/stats\n")
    with fucina.load(artifact, "cpu", threads=1) as model:
        asked = [*first, {"role": "user", "content": "More"}]
        assert out == model.generate(asked, max_tokens=4).text + "\n"
    assert "cached)" in err


def test_saved_sessions_are_listed_forked_rewound_and_removed(command, artifact):
    command("chat", artifact, "--session", "a", *SHORT, stdin=b"One \x1b[2J\nTwo\n")
    assert command("sessions", "fork", "a", "b")[0] == command("sessions", "rewind", "b")[0] == 0
    assert messages(command, "b") == messages(command, "a")[:2]
    assert files.state_path("b").samefile(files.state_path("a"))
    assert r"user: One \x1b[2J" in command("sessions", "show", "b")[1]
    files.session_path("broken").write_text("{")
    _, out, err = command("sessions", "list", "--json")
    assert [(row["name"], row["turns"]) for row in json.loads(out)] == [("a", 2), ("b", 1)]
    assert "broken.json is damaged" in err
    for arguments, message in (
        (("fork", "a", "b"), "already a session"),
        (("rewind", "b", "--turns", 2), "has 1 turn,"),
        (("show", "c"), "No session is saved as 'c'"),
        (("remove", "../models"), "cannot name a session"),
    ):
        assert message in command("sessions", *arguments)[0]
    assert [command("sessions", "remove", name)[0] for name in ("a", "broken")] == [0, 0]
    assert (files.saved_names(), files.state_path("a").exists()) == (["b"], False)


def test_a_message_shows_its_text_and_its_tool_calls(command):
    call = {"function": {"name": "weather", "arguments": {"city": "Forlì"}}}
    said = {"role": "assistant", "content": "Let me look.", "tool_calls": [call]}
    silent = {"role": "assistant", "content": ""}
    files.write_session("a", "model", Conversation(messages=(said, silent)), over=None)
    lines = command("sessions", "show", "a")[1].splitlines()
    assert (lines[0], json.loads(lines[1])) == ("assistant: Let me look.", [call])
    assert "Forlì" in lines[1]
    assert lines[3] == "assistant: "
