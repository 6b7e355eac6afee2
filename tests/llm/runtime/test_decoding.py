from contextlib import nullcontext
from itertools import zip_longest

import pytest

from fucina.errors import NumericalError
from fucina.llm.bench.shapes import Shape, random_engine
from fucina.llm.runtime.decoding import decode
from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.sampling import Sampler, Sampling

SMALL = Shape("small", 2, 64, (4, 2, 16), 160, 384)


@pytest.fixture(params=["cpu", "cuda"])
def engine(request):
    device = request.getfixturevalue(request.param)
    return random_engine(SMALL, "Q8_0", device, Limits(context=256, contexts=4), deterministic=True)


def start(engine, seeds, overlap, stop_ids=(), **settings):
    """Return replies of different lengths, and the steps that make them."""
    samplers = [Sampler(Sampling(temperature=0.8, seed=seed, **settings), ()) for seed in seeds]
    replies = [
        Reply([seed, 7, 9] * seed, sampler, 40 - seed, stop_ids=stop_ids)
        for seed, sampler in zip(seeds, samplers, strict=True)
    ]
    sequences = {reply: engine.pages.open() for reply in replies}
    return replies, decode(lambda: nullcontext(engine), sequences, overlap)


def finish(replies, steps, beside=()):
    list(zip_longest(steps, beside))
    return [reply.token_ids for reply in replies]


@pytest.mark.parametrize("settings", [{}, {"frequency_penalty": 2.0}], ids=["plain", "penalised"])
@pytest.mark.parametrize("seeds", [[1], [2, 3, 11]], ids=len)
def test_running_a_step_ahead_draws_the_same_tokens(engine, seeds, settings):
    expected = finish(*start(engine, seeds, False, **settings))
    assert [len(tokens) for tokens in expected] == [40 - seed for seed in seeds]
    assert len(set(expected[0])) > 20
    assert finish(*start(engine, seeds, True, **settings)) == expected
    # Another reply's steps come between, and overwrite the draws on the device.
    assert finish(*start(engine, seeds, True, **settings), start(engine, [5], True)[1]) == expected


def test_a_reply_that_stops_while_a_step_is_ahead_leaves_the_others_as_they_were(engine):
    whole = finish(*start(engine, [2, 3, 11], False))
    stop = whole[1][9]
    expected = [tokens[: tokens.index(stop)] if stop in tokens else tokens for tokens in whole]
    assert finish(*start(engine, [2, 3, 11], True, {stop})) == expected


def test_a_failed_draw_is_an_error_though_the_next_step_has_started(engine):
    _, steps = start(engine, [1], True)
    next(steps)
    pool = engine._resident.pool[:1]
    engine.device.write(pool, engine.device.read(pool) * float("nan"))
    with pytest.raises(NumericalError):
        next(steps)
