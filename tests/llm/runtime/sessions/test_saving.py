import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import fucina
from fucina.errors import CapacityError, ConflictError, FormatError, InputError, UnsupportedError
from fucina.llm.runtime.scores import AllLogits
from fucina.llm.runtime.sessions import files
from fucina.llm.runtime.sessions.session import Turn

WARM = {"max_tokens": 6, "ignore_eos": True, "temperature": 1.0, "frequency_penalty": 0.5}
LONG = "The smith heats the iron in the forge. " * 3


def saved_session(model):
    session = model.session("work")
    session.configure(system="Be brief: 日本語 😀", logit_bias={5: -np.inf}, **WARM)
    session.send(LONG)
    session.save()
    return session


def next_turn(session):
    """Return the logits of a turn's draws, and how much of its prompt was cached."""
    turn = Turn(session, "Again", {})
    turn.reply.observer = observer = AllLogits(256, 384)
    observer.position = first = len(turn.reply.prompt) - 1
    session._runtime.finish([turn.reply])
    turn.commit()
    return observer.logits[first : observer.position].tobytes(), turn.reply.cached_tokens


def test_a_restored_session_continues_with_the_same_bits_from_its_saved_state(load, caplog):
    session = saved_session(load())
    restored = load().session("work")
    assert (restored.saved, restored._conversation) == (True, session._conversation)
    logits, cached = next_turn(restored)
    assert (logits, cached) == next_turn(session)
    assert cached > 64
    assert (restored.saved, restored._conversation) == (False, session._conversation)
    assert not caplog.records
    restored.restore()
    assert next_turn(restored)[0] == logits


def test_the_same_artifact_in_another_place_keeps_the_cache(load, tiny_gguf, tmp_path):
    saved_session(load())
    assert next_turn(load(shutil.copy(tiny_gguf, tmp_path)).session("work"))[1] > 64


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (None, "was not kept"),
        (lambda data: data[: len(data) // 2], "is cut off"),
        (lambda data: flip(data, len(data) // 2), "is damaged"),
        (lambda data: flip(data, 6), "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: data.replace(b"'cpu'", b"'gpu'"), "was saved with another backend"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "has another format"),
    ],
)
def test_an_unfit_cache_is_computed_again_with_a_notice(load, caplog, damage, reason):
    session, path = saved_session(load()), files.state_path("work")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    model = load()
    restored = model.session("work")
    assert f"reads the conversation again, since its cache {reason}." in caplog.text
    assert model._runtime.status()["pool_tokens_used"] == 0
    assert next_turn(restored) == (next_turn(session)[0], 0)


def test_another_layout_or_artifact_never_gets_the_cache(load, tiny_gguf, tmp_path, caplog):
    messages = saved_session(load()).messages
    other = fucina.compile(tiny_gguf.parent, tmp_path / "other.gguf", quant="Q4_0")
    for model, what in ((load(kv="f32"), "layout"), (load(other), "artifact")):
        restored = model.session("work")
        assert f"was saved with another {what}" in caplog.text
        assert (restored.messages, next_turn(restored)[1]) == (messages, 0)


@contextmanager
def disk_with_room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_keeps_the_last_save_and_costs_only_the_cache(load, home, caplog):
    session = saved_session(load())
    session.send("More")
    with disk_with_room_for(100), pytest.raises(CapacityError, match=r"work\.json"):
        session.save()
    assert (session.turns, session.saved, load().session("work").turns) == (2, False, 1)
    with disk_with_room_for(8000):
        session.save()
    assert "The session is saved, but not its keys and values" in caplog.text
    assert not list(home.rglob(".fucina-partial-*"))
    logits, cached = next_turn(load().session("work"))
    assert (logits, cached > 64) == (next_turn(session)[0], True)  # The older cache still helps.


def test_a_session_can_be_saved_after_its_model_is_closed(load, caplog):
    with load() as model:
        session = model.session("work")
        session.send("Hello", max_tokens=2)
    session.save()
    assert "saved, but not its keys and values. This model has been closed" in caplog.text
    assert load().session("work").messages == session.messages


WRITER = """
import sys, fucina
session = fucina.load(sys.argv[1], "cpu", threads=1).session("work")
while True:
    session.rewind(session.turns)
    session.send("iron " * 40, max_tokens=4, seed=0)
    session.save()
    print(flush=True)
"""


def test_a_writer_that_is_killed_leaves_a_whole_session(load, tiny_gguf, home):
    expected = load().session("other")
    expected.send("iron " * 40, max_tokens=4, seed=0)
    logits = next_turn(expected)[0]
    for delay in (0.001, 0.004, 0.009):
        command = [sys.executable, "-c", WRITER, tiny_gguf]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            assert writer.stdout.readline() == b"\n"
            time.sleep(delay)
            writer.send_signal(signal.SIGKILL)
        restored = load().session("work")
        assert next_turn(restored)[0] == logits
        restored.save()
        assert [path for path in home.rglob(".fucina-partial-*") if path.is_dir()] == []


def test_one_program_never_overwrites_what_another_saved(load):
    ours, theirs = saved_session(load()), load().session("work")
    theirs.send("Theirs")
    theirs.save()
    ours.send("Ours")
    with pytest.raises(ConflictError, match="Another program saved"):
        ours.save()
    ours.fork("ours").save()
    ours.restore()
    assert ours.messages == theirs.messages
    assert files.saved_names() == ["ours", "work"]


VERSION_1 = {
    "version": 1,
    "model": "smol",
    "saved_at": "2026-12-26T09:00:00+00:00",
    "revision": "00",
    "conversation": {
        "system": "Rules",
        "messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": "Hi"}],
        "tokens": [1, 2, 3],
        "options": {"max_tokens": 3, "logit_bias": [[9, 99], [8, None]]},
        "sampler": {"seed": 7, "position": 2},
        "turns": [{"messages": 0, "kept": 0, "tail": [], "sampler": {"seed": 7, "position": 0}}],
    },
}


def write(content):
    files.session_path("work").parent.mkdir(exist_ok=True)
    files.session_path("work").write_bytes(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens_whole_however_an_editor_saved_it(load, encoding):
    text = json.dumps(VERSION_1, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    write(text.encode(encoding))
    session = load().session("work")
    assert [message["content"] for message in session.messages] == ["Rules", "é", "Hi"]
    session.save()
    stored = json.loads(files.session_path("work").read_bytes())
    assert stored["conversation"] == VERSION_1["conversation"]
    assert session.send("More").token_ids == [9, 9, 9]


def changed(**conversation):
    return json.dumps(VERSION_1 | {"conversation": VERSION_1["conversation"] | conversation})


@pytest.mark.parametrize(
    ("content", "kind", "message"),
    [
        (json.dumps(VERSION_1)[:-9], FormatError, "work.json is damaged"),
        ("[" * 10**5, FormatError, "damaged"),
        ("[]", FormatError, "no version"),
        ('{"version": 2}', UnsupportedError, "version 2"),
        (changed(tokens=["x"]), FormatError, "conversation.tokens.0"),
        (changed(messages=[]), FormatError, "turns do not fit"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_is_named_and_left_alone(load, content, kind, message):
    write(content.encode())
    with pytest.raises(kind, match=message):
        load().session("work")
    assert files.session_path("work").read_text() == content


@pytest.mark.parametrize(
    "name",
    ["", "..", "../a", "a/b", "a\\b", "/a", "C:a", ".a", "a.", "a\n", "a\0", "NUL", "x" * 61, 5],
)
def test_a_name_cannot_leave_its_folder(name):
    with pytest.raises(InputError, match="cannot name a session"):
        files.session_path(name)


def test_names_in_any_script_are_saved_where_only_their_owner_reads(load):
    model = load()
    for name in ("cafe\u0301 2.0", "日本語", "हिन्दी", "𠮷" * 60):
        model.session(name).save()
    assert model.session("caf\u00e9 2.0").saved
    assert len(files.saved_names()) == 4
    assert files.session_path("a").parent.stat().st_mode & 0o077 == 0
