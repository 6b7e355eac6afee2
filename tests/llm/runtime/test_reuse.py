"""Prefixes, guesses and sessions on each kind of state that a layer keeps."""

import pytest

import fucina
from fucina.llm.runtime.scheduling.speculation import Speculator
from fucina.llm.sources import registry
from tests.homes import own_home
from tests.llm.checkpoints import tiny_checkpoint

SAMPLED = {"max_tokens": 40, "ignore_eos": True, "temperature": 0.3, "seed": 1}
PROMPT = [*range(3, 40)] * 4
LONG = "The smith heats the iron in the forge. " * 3


@pytest.fixture(scope="module", params=["mistral", "qwen35"], ids=["window", "recurrent"])
def artifact(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    tiny_checkpoint(request.param, folder)
    return fucina.compile(folder, folder / "tiny.gguf", quant="F16")


@pytest.fixture(params=["cpu", "cuda"])
def load(request, artifact):
    request.getfixturevalue(request.param)
    options = {"threads": 1, "deterministic": True}
    return lambda **more: fucina.load(artifact, request.param, **options, **more)


def test_writing_a_reply_again_reuses_its_prompt(load):
    with load() as model:
        first, again = (model.generate(PROMPT, **SAMPLED) for _ in range(2))
    assert again.token_ids == first.token_ids
    assert (first.cached_tokens, again.cached_tokens >= len(PROMPT) - 16) == (0, True)


def test_guesses_right_and_wrong_change_no_token(load, artifact, monkeypatch):
    observe = Speculator.observe
    monkeypatch.setattr(Speculator, "observe", lambda *given: observe(*given[:-1], 1.0))
    with load() as plain, load(draft=artifact, lookup=True) as guessing:
        expected = plain.generate(PROMPT, **SAMPLED).token_ids
        assert guessing.generate(PROMPT, **SAMPLED).token_ids == expected
        counts = guessing._runtime.status()["counts"]
    assert 0 < counts["accepted_tokens"] < counts["guessed_tokens"]


def test_a_registered_draft_has_its_registered_format(tiny_gguf, tmp_path, monkeypatch, caplog):
    own_home(monkeypatch, tmp_path)
    registry.register("small", registry.Entry(str(tiny_gguf.parent), "F16"))
    with caplog.at_level("INFO", "fucina"), fucina.load(tiny_gguf, "cpu", draft="small"):
        assert "Model: F16" in caplog.text


def test_a_session_forks_rewinds_and_is_restored_from_its_state(load, tmp_path, monkeypatch):
    own_home(monkeypatch, tmp_path)
    with load() as model, load() as restarted:
        session = model.session("a")
        session.configure(**SAMPLED | {"max_tokens": 8})
        session.send(LONG)
        session.save()
        fork, restored = session.fork("b"), restarted.session("a")
        replies = [each.send("More") for each in (session, fork, restored)]
        session.rewind()
        replies.append(session.send("More"))
        with load() as cold:
            cold.session("c").configure(**SAMPLED | {"max_tokens": 8})
            replies.append([cold.session("c").send(text) for text in (LONG, "More")][-1])
    assert len({tuple(reply.token_ids) for reply in replies}) == 1
    assert min(reply.cached_tokens for reply in replies) >= 32


def test_state_saved_under_short_rotary_factors_is_not_used_under_long_ones(tmp_path):
    tiny_checkpoint("phi3", tmp_path)
    path = fucina.compile(tmp_path, tmp_path / "tiny.gguf", quant="F16")
    identities = []
    for context in (8, 16, None):
        with fucina.load(path, "cpu", threads=1, context=context) as model:
            identities.append(model._runtime.identity)
    assert identities[0] == identities[1] != identities[2]
