import signal

import numpy as np
import pytest

from fucina.device.cpu import CpuDevice
from fucina.errors import DeviceError, QueueFullError
from fucina.llm.bench.random_weights import random_engine
from fucina.llm.bench.shapes import Shape
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.runtime import Runtime, Serving
from tests.llm.measures import log_probabilities

SMALL = Shape("small", 2, 64, (4, 2, 16), 160, 384)
SAMPLED = {"temperature": 0.8, "seed": 1, "max_tokens": 40}


@pytest.fixture(scope="module")
def cpu():
    with CpuDevice(threads=1) as device:
        yield device


def small_runtime(device, ahead=False, sequences=128, **serving):
    engine = random_engine(SMALL, "Q8_0", device, Limits(256, "f16", sequences), deterministic=True)
    engine.asynchronous = ahead
    return Runtime(engine, {}, Serving(**serving))


def tokens(runtime, prompts, **options):
    replies = [
        runtime.reply(p, SAMPLED | {"max_tokens": 40 - len(p) % 30} | options) for p in prompts
    ]
    return [each.token_ids for each in runtime.finish(replies)]


@pytest.mark.parametrize("name", ["cpu", "cuda"])
@pytest.mark.parametrize("options", [{}, {"frequency_penalty": 2.0}], ids=["plain", "penalised"])
def test_sharing_running_ahead_and_guessing_draw_the_same_tokens(request, name, options):
    device = request.getfixturevalue(name)
    prompts = [[3, 7, 9] * count for count in (40, 2, 33, 11, 35)]
    expected = [tokens(small_runtime(device), [prompt], **options)[0] for prompt in prompts]
    assert len(set(expected[0])) > 20
    assert tokens(small_runtime(device, ahead=True), prompts, **options) == expected
    assert tokens(small_runtime(device, sequences=2), prompts, **options) == expected


@pytest.mark.parametrize("options", [{}, {"frequency_penalty": 0.3}], ids=["plain", "penalised"])
def test_a_draft_changes_no_token(cpu, options):
    options |= {"temperature": 0.02}
    expected = tokens(small_runtime(cpu), [[5] * 30], **options)
    runtime = small_runtime(cpu, draft=random_engine(SMALL, "Q8_0", cpu, Limits(256)), lookup=True)
    assert tokens(runtime, [[5] * 30], **options) == expected
    assert runtime.status()["counts"]["guessed_tokens"] > 0


def test_scores_are_the_models_log_probabilities(model):
    runtime, prompt = model._runtime, list(range(5, 95))
    model.generate(prompt, max_tokens=1)  # A cached prefix has no logits, so it must not be used.
    options = SAMPLED | {"ignore_eos": True}
    echo = runtime.reply(prompt, options, logprobs=3, score_prompt=True)
    plain = runtime.reply(prompt, options, logprobs=0)
    runtime.finish([echo, plain])
    text = prompt + echo.token_ids
    expected = log_probabilities(model.logits(text))
    assert [score.token for score in echo.logprobs] == text[1:]
    for score, row in zip(echo.logprobs, expected, strict=False):
        assert score.logprob == pytest.approx(row[score.token], abs=1e-5)
        assert [token for token, _ in score.top] == np.argsort(-row)[:3].tolist()
    assert [s.logprob for s in plain.logprobs] == [s.logprob for s in echo.logprobs[89:]]


def test_a_full_queue_refuses_whole_requests_until_it_has_room(cpu):
    runtime = small_runtime(cpu, sequences=2, queue=1)
    replies = [runtime.reply([1], SAMPLED) for _ in range(4)]
    runtime.submit(replies[:2])
    with pytest.raises(QueueFullError, match="2 replies are open, and the limit is 3"):
        runtime.submit(replies[2:])
    runtime.cancel(replies[0])
    runtime.advance()
    assert len(runtime.finish(replies[2:])) == 2


def test_a_failed_device_stays_out_of_use(cpu, monkeypatch):
    def fail(*arguments):
        raise DeviceError("lost")

    runtime = small_runtime(cpu)
    monkeypatch.setattr(cpu, "write", fail)
    with pytest.raises(DeviceError, match="lost"):
        tokens(runtime, [[1]])
    monkeypatch.undo()
    with pytest.raises(DeviceError, match="Load the model again"):
        tokens(runtime, [[1]])


def test_ctrl_c_waits_for_the_step_and_keeps_its_work(cpu, monkeypatch):
    runtime, read_later = small_runtime(cpu), cpu.read_later
    with monkeypatch.context() as patch:
        patch.setattr(
            cpu, "read_later", lambda b: signal.raise_signal(signal.SIGINT) or read_later(b)
        )
        with pytest.raises(KeyboardInterrupt):
            tokens(runtime, [[4] * 100])
    assert runtime.finish([runtime.reply([4] * 100, SAMPLED)])[0].cached_tokens == 99


def test_nothing_compiles_or_is_recorded_after_the_warm_up(cpu, monkeypatch):
    runtime = small_runtime(cpu)
    runtime.warm_up()
    monkeypatch.setattr(cpu, "record", None)
    for count in (1, 5, 64):
        assert len(tokens(runtime, [[count, index] * count for index in range(count)])) == count
