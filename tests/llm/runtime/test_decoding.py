from contextlib import nullcontext

import pytest

from fucina.errors import NumericalError
from fucina.llm.bench.shapes import Shape, random_engine
from fucina.llm.runtime.decoding import decode
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.sampling import Sampler, Sampling

SMALL = Shape("small", 2, 64, (4, 2, 16), 160, 384)


@pytest.fixture(params=["cpu", "cuda"])
def engine(request):
    device = request.getfixturevalue(request.param)
    return random_engine(SMALL, "Q8_0", device, Limits(context=256, contexts=4))


def start(engine, seeds, **settings):
    sequences = [engine.pages.open() for _ in seeds]
    prompts = [[seed, 7, 9] * seed for seed in seeds]
    samplers = [Sampler(Sampling(temperature=0.8, seed=seed, **settings), ()) for seed in seeds]
    return decode(lambda: nullcontext(engine), sequences, prompts, samplers, 40)


@pytest.mark.parametrize("settings", [{}, {"frequency_penalty": 2.0}], ids=["plain", "penalised"])
@pytest.mark.parametrize("seeds", [[1], [2, 3, 11]], ids=len)
def test_running_a_step_ahead_draws_the_same_tokens(engine, monkeypatch, seeds, settings):
    monkeypatch.setattr(engine.device, "asynchronous", False)
    expected = list(start(engine, seeds, **settings))
    monkeypatch.setattr(engine.device, "asynchronous", True)
    assert list(start(engine, seeds, **settings)) == expected
    # Another reply's steps come between, and overwrite the draws on the device.
    taking_turns = zip(start(engine, seeds, **settings), start(engine, [5]), strict=True)
    assert [tokens for tokens, _ in taking_turns] == expected
    assert len({tokens[0] for tokens in expected}) > 20


def test_a_failed_draw_is_an_error_though_the_next_step_has_started(engine, monkeypatch):
    monkeypatch.setattr(engine.device, "asynchronous", True)
    steps = start(engine, [1])
    next(steps)
    pool = engine._resident.pool[:1]
    engine.device.write(pool, engine.device.read(pool) * float("nan"))
    with pytest.raises(NumericalError):
        next(steps)
