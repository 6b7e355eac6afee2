import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fucina
from fucina.errors import CapacityError, InputError
from tests.llm.checkpoints import tiny_checkpoint
from tests.llm.measures import log_probabilities

PROMPT = [5, 80, 300, 17]
LONG = {"max_tokens": 40, "ignore_eos": True}
END_OF_TURN = 2


def test_cached_decoding_equals_one_pass_over_the_text(model):
    reply = model.generate(PROMPT, **LONG)
    logits = model.logits(np.array(PROMPT + reply.token_ids))
    assert (logits.shape, logits.dtype) == ((44, 384), np.float32)
    assert reply.token_ids == logits[3:-1].argmax(axis=1).tolist()
    assert (reply.finish_reason, reply.prompt_tokens, reply.decode_steps) == ("length", 4, 39)
    assert model.logits([]).shape == (0, 384)


def test_text_and_chat_prompts_are_their_token_ids(model):
    messages = [{"role": "user", "content": "Hello world!"}]
    for prompt, ids in (
        ("Hello world!", model.tokenizer.encode("Hello world!")),
        (messages, model.tokenizer.encode_chat(messages)),
    ):
        assert model.generate(prompt, **LONG).token_ids == model.generate(ids, **LONG).token_ids


def test_the_stream_adds_up_to_the_reply(model):
    options = LONG | {"temperature": 1.0, "seed": 3}
    stream = model.stream(PROMPT, **options)
    pieces, reply = list(stream), model.generate(PROMPT, **options)
    assert len(pieces) > 10
    assert "".join(pieces) == stream.result.text == reply.text
    assert next(stream, None) is None
    assert stream.result.token_ids == reply.token_ids
    assert model.generate(PROMPT, **options | {"seed": 4}).token_ids != reply.token_ids


def test_a_stop_string_or_token_ends_the_reply(model):
    letters = {model.tokenizer.encode(letter)[0]: 50 for letter in "abcdefgh"}
    options = LONG | {"logit_bias": letters, "temperature": 5.0, "seed": 0}
    text = model.generate(PROMPT, **options).text
    stopped = model.generate(PROMPT, **options, stop=["zzz", text[10:15]])
    assert (stopped.text, stopped.finish_reason) == (text[:10], "stop")
    ended = model.generate(PROMPT, logit_bias={END_OF_TURN: 100})
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("", [], "stop")
    assert model.generate(PROMPT, logit_bias={END_OF_TURN: 100}, **LONG).token_ids == [2] * 40


def test_draws_follow_the_models_distribution(model):
    shares = np.exp(log_probabilities(model.logits(PROMPT)[-1] / 0.7))
    best = np.argsort(-shares)[:4]
    options = {"max_tokens": 1, "temperature": 0.7, "top_k": 4, "ignore_eos": True}
    counts = Counter(model.generate(PROMPT, **options, seed=s).token_ids[0] for s in range(2000))
    expected = 2000 * shares[best] / shares[best].sum()
    assert set(counts) == set(best)
    chi_square = sum((counts[t] - n) ** 2 / n for t, n in zip(best, expected, strict=True))
    assert chi_square < 16.3  # The 99.9th percentile, for three degrees of freedom.


def test_penalties_follow_their_definitions(model):
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.05}
    options = {"max_tokens": 200, "ignore_eos": True, "logit_bias": {80: 1.5}}
    reply = model.generate(PROMPT, **options, **penalties).token_ids
    assert reply != model.generate(PROMPT, **options).token_ids
    for step, scores in enumerate(model.logits(PROMPT + reply)[3:-1].astype(np.float64)):
        seen = list({*PROMPT, *reply[:step]})
        scores[seen] *= np.where(scores[seen] > 0, 1 / 1.1, 1.1)
        scores[80] += 1.5
        for token, count in Counter(reply[:step]).items():
            scores[token] -= 0.2 + 0.05 * count
        assert reply[step] == scores.argmax()


def test_the_request_overrides_the_models_sampling_defaults(model, tmp_path):
    tiny_checkpoint("llama", tmp_path)
    shipped = '{"do_sample": true, "temperature": 1.5, "top_k": 7, "eos_token_id": 2}'
    (tmp_path / "generation_config.json").write_text(shipped)
    with fucina.load(fucina.compile(tmp_path, tmp_path / "warm.gguf"), "cpu") as warm:
        for asked, meant in (
            ({}, {"temperature": 1.5, "top_k": 7}),
            ({"top_k": 3, "temperature": None}, {"temperature": 1.5, "top_k": 3}),
            ({"temperature": 0}, {}),
        ):
            expected = model.generate(PROMPT, **LONG, **meant, seed=1).token_ids
            assert warm.generate(PROMPT, **LONG, **asked, seed=1).token_ids == expected


def test_the_context_is_never_passed_or_cut(tiny_gguf):
    with fucina.load(tiny_gguf, "cpu", context=50) as model:
        reply = model.generate([7] * 45, ignore_eos=True)
        assert (len(reply.token_ids), reply.finish_reason) == (5, "length")
        assert len(model.logits([7] * 50)) == 50
        for call, count in ((model.stream, 50), (model.logits, 51)):
            with pytest.raises(
                CapacityError, match=f"has {count} tokens, and the context holds 50"
            ):
                call([7] * count)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "Expected a list of token ids"),
        (b"hello", {}, "Expected a list of token ids"),
        (bytearray(b"hello"), {}, "Expected a list of token ids"),
        ({1, 2}, {}, "Expected a list of token ids"),
        (np.array(3), {}, "Expected a list of token ids"),
        ([1, 384], {}, "384 is not a token id of this model, whose ids run from 0 to 383"),
        ([-1], {}, "-1 is not a token id"),
        ([1.0], {}, "1.0 is not a token id"),
        (np.ones((1, 2), int), {}, r"\[1, 1\] is not a token id"),
        (PROMPT, {"temperature": -1}, "temperature must be a number from 0"),
        (PROMPT, {"temperature": float("nan")}, "not nan"),
        (PROMPT, {"top_k": 1.5}, "top_k must be a whole number"),
        (PROMPT, {"top_p": "0.9"}, "top_p"),
        (PROMPT, {"repetition_penalty": 0}, "repetition_penalty"),
        (PROMPT, {"seed": 0.5}, "seed"),
        (PROMPT, {"ignore_eos": "no"}, "ignore_eos must be True or False"),
        (PROMPT, {"max_tokens": -1}, "max_tokens"),
        (PROMPT, {"logit_bias": {999: 1}}, "999 is not a token id"),
        (PROMPT, {"logit_bias": {1: float("inf")}}, "logit_bias"),
        (PROMPT, {"stop": [""]}, "stop"),
        (PROMPT, {"stop": np.array(["a", "b"])}, "stop"),
        (PROMPT, {"temprature": 1}, "no option named 'temprature'"),
    ],
)
def test_bad_requests_are_refused_at_once(model, prompt, options, message):
    with pytest.raises(InputError, match=message):
        model.stream(prompt, **options)


def test_threads_and_open_streams_get_what_they_would_alone(model):
    def reply(seed):
        return model.generate([seed + 3] * 9, max_tokens=20, temperature=1.0, seed=seed).token_ids

    alone = [reply(seed) for seed in range(12)]
    waiting = model.stream(PROMPT, **LONG)
    first = next(waiting)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(12))) == alone
    assert first + "".join(waiting) == model.generate(PROMPT, **LONG).text


def test_a_batch_gets_what_each_prompt_would_alone(model):
    prompts = ["Hello", [{"role": "user", "content": "Hi"}], *([n] * n for n in range(3, 75))]
    options = {"temperature": 1.0, "seed": 5, "max_tokens": 30, "stop": ["ee", "th"]}
    alone = [model.generate(prompt, **options) for prompt in prompts]
    together = model.generate_batch(iter(prompts), **options)
    for field in ("text", "token_ids", "finish_reason"):
        assert [getattr(r, field) for r in together] == [getattr(r, field) for r in alone]
    assert {reply.finish_reason for reply in alone} == {"stop", "length"}
    assert model.generate_batch([]) == []
    assert model.generate("Hello", max_tokens=0).token_ids == []
    for no_list in ("Hello", {"role": "user", "content": "Hi"}, {"Hello", "Hi"}):
        with pytest.raises(InputError, match="a list of prompts"):
            model.generate_batch(no_list)


def test_a_batch_may_bias_every_token(model):
    bias = {token: 50 if token == 9 else -50 for token in range(384)}
    replies = model.generate_batch([PROMPT] * 20, logit_bias=bias, max_tokens=2)
    assert [reply.token_ids for reply in replies] == [[9, 9]] * 20


def test_replies_side_by_side_each_have_the_whole_context(model):
    streams = [model.stream([7] * 210, **LONG) for _ in range(12)]
    assert len({"".join(pieces) for pieces in zip(*zip(*streams, strict=True), strict=True)}) == 1


def test_a_vast_text_is_refused_from_its_start(model):
    for prompt in ("iron " * 10**7, [{"role": "user", "content": "iron " * 10**7}]):
        with pytest.raises(CapacityError, match=r"first 524,288 of its 50,000,000 .* holds 256"):
            model.stream(prompt)


def test_numpy_integers_and_capitals_are_understood(tiny_gguf):
    with fucina.load(tiny_gguf, "cpu", kv="F32", context=np.int64(64), threads=np.int8(1)) as model:
        assert model.context == 64
        assert len(model.generate(PROMPT, max_tokens=np.int64(3), ignore_eos=True).token_ids) == 3


def test_abandoned_streams_give_their_pages_back(model):
    for attempt in range(40):
        stream = model.stream([7] * 200, **LONG)
        next(stream)
        if attempt % 2:
            stream.close()
        del stream
    model.generate(PROMPT, max_tokens=1)
    with model._runtime.turn() as loaded:
        loaded.scheduler.cache.clear()
    assert model._runtime.status()["pool_tokens_used"] == 0


def test_closing_frees_the_engine_even_under_an_open_stream(model):
    stream, engine = model.stream(PROMPT, **LONG), weakref.ref(model._runtime._loaded().engine)
    next(stream)
    model.close()
    gc.collect()
    assert engine() is None
    for use in (lambda: list(stream), lambda: model.logits([1])):
        with pytest.raises(InputError, match="closed"):
            use()


def test_the_public_names_all_load():
    assert all(getattr(fucina, name) for name in fucina.__all__)
    assert set(fucina.__all__) <= set(dir(fucina))
    assert not hasattr(fucina, "nothing")
