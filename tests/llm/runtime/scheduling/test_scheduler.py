import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fucina.errors import DeviceError, InputError, NumericalError
from fucina.llm.runtime.scheduling import Scheduler
from fucina.llm.runtime.scheduling.draft import Draft
from fucina.llm.runtime.scheduling.lookup import Lookup
from fucina.llm.runtime.scheduling.speculation import Speculator
from fucina.llm.runtime.scores import LogProbabilities
from tests.llm.runtime.scheduling.toy import (
    POISON,
    VOCABULARY,
    Toy,
    alone,
    assert_nothing_leaks,
    echoing,
    reply,
    run,
    text,
)

both_kinds = pytest.mark.parametrize("recurrent", [False, True], ids=["pages", "recurrent"])


class Eager(Speculator):
    """Takes guesses to be nearly free, whatever the clock says."""

    def observe(self, replies, wish, guessed, seconds):
        super().observe(replies, wish, guessed, 1 + 0.01 * guessed)


REQUESTS = st.fixed_dictionaries(
    {
        "shared": st.integers(0, 150),
        "own": st.integers(1, 60),
        "limit": st.integers(0, 45),
        "wait": st.integers(0, 12),
        "cancel": st.none() | st.integers(0, 20),
        "kind": st.sampled_from(["plain", "plain", "penalised", "scored"]),
    }
)


@settings(max_examples=250)
@given(
    st.lists(REQUESTS, min_size=1, max_size=10),
    st.sampled_from([8, 11, 40]),
    st.sampled_from([1, 2, 5, 16]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "lookup", "draft"]),
)
def test_every_reply_is_what_it_would_be_alone(requests, pages, slots, recurrent, ahead, guesser):
    toy = Toy(pages, slots, recurrent, ahead, echoing)
    small = Toy(8, 4, recurrent, ahead, lambda history, _: echoing(history, 0))
    guessers = {"lookup": Lookup(), "draft": Draft(small, 200, VOCABULARY)}
    scheduler = Scheduler(toy, guesser and Eager([guessers[guesser]]))
    replies, cancels, step = [], {}, 0
    for seed, request in enumerate(requests):
        prompt = text(150, 0)[: request["shared"]] + text(request["own"], seed % 3)
        more = {
            "plain": {},
            "penalised": {"sampling": {"repetition_penalty": 1.2}},
            "scored": {"observer": LogProbabilities(seed % 2 * (len(prompt) - 1), 1)},
        }[request["kind"]]
        replies.append(reply(prompt, request["limit"], seed, stop_ids={7}, **more))
        scheduler.submit(replies[-1:])
        if request["cancel"] is not None:
            cancels[replies[-1]] = step + request["cancel"]
        for _ in range(request["wait"]):
            for each, moment in cancels.items():
                each.cancelled = step >= moment
            scheduler.advance()
            step += 1
    run(scheduler)

    for seed, (each, request) in enumerate(zip(replies, requests, strict=True)):
        expected = alone(each.prompt, request["limit"], seed, {7}, echoing)
        assert (each.done, each.error) == (True, None)
        assert each.token_ids == (expected[: len(each.token_ids)] if each.cancelled else expected)
        if each.observer and not each.cancelled:
            scored = (each.prompt[1:] if seed % 2 == 0 else []) + expected
            assert [score.token for score in each.logprobs] == scored
    assert_nothing_leaks(scheduler, toy.pages)


@both_kinds
def test_a_second_turn_reads_only_its_new_tokens(recurrent):
    scheduler = Scheduler(Toy(80, recurrent=recurrent))
    run(scheduler, first := reply(text(2000, 0), 10))
    run(scheduler, second := reply(first.prompt + first.token_ids + text(25, 1), 5))
    assert second.cached_tokens == 2009  # The reply's last token was drawn, and never read.
    assert scheduler.counts.read_tokens == 2000 + 26


@pytest.mark.parametrize(("recurrent", "cached"), [(False, 299), (True, 284)])
def test_a_reply_is_written_again_without_reading_its_prompt_again(recurrent, cached):
    scheduler = Scheduler(Toy(recurrent=recurrent))
    run(scheduler, reply(text(300, 0), 40))
    run(scheduler, again := reply(text(300, 0), 40, seed=1))
    assert (again.cached_tokens, again.token_ids) == (cached, alone(again.prompt, 40, 1))


@both_kinds
def test_prompts_that_arrive_together_read_their_common_start_once(recurrent):
    scheduler = Scheduler(Toy(recurrent=recurrent))
    replies = [reply([*text(400, 0), index, *text(9, index)], 3) for index in range(4)]
    run(scheduler, *replies)
    assert [each.cached_tokens for each in replies] == [0, 400, 400, 400]


def test_the_prefix_used_least_recently_gives_up_its_end_first():
    scheduler = Scheduler(Toy(pages=10))
    a, b, c = text(127, 1), text(127, 2), text(100, 3)
    for prompt in (a, b, a, c):
        run(scheduler, reply(prompt, 1))
    assert [scheduler.cache.find(prompt, 999)[1] for prompt in (a, b, c)] == [127, 64, 100]


def test_a_flood_of_short_prompts_leaves_a_long_prefix_and_a_bounded_cache():
    toy = Toy(pages=500)
    scheduler = Scheduler(toy)
    for prompt in (text(300, 0), *(text(20, seed) for seed in range(1, 400))):
        run(scheduler, reply(prompt, 1))
    assert scheduler.cache.find(text(300, 0), 999)[1] == 300
    assert toy.pages.high_water < 50


def test_the_youngest_reply_is_preempted_when_pages_run_out():
    toy = Toy(pages=8)
    scheduler = Scheduler(toy)
    old, young = reply(text(40, 0), 200), reply(text(40, 1), 200, seed=1)
    scheduler.submit([old, young])
    while not old.done:
        assert scheduler.advance()
    assert (scheduler.counts.preemptions, young.done) == (1, False)
    run(scheduler)
    assert young.token_ids == alone(young.prompt, 200, 1)


def test_a_huge_prompt_holds_up_neither_a_reply_nor_a_short_prompt():
    toy = Toy(pages=200)
    scheduler = Scheduler(toy)
    writing, huge, short = reply([1], 100), reply(text(5000, 0), 1), reply(text(12, 1), 1)
    for each in (writing, huge, short):
        scheduler.submit([each])
        scheduler.advance()
    scheduler.advance()
    assert (len(writing.token_ids), short.done) == (4, True)
    assert all(sum(step) <= toy.max_tokens // 4 for step in toy.steps)
    assert huge.read_tokens >= 3 * 8


@pytest.mark.parametrize("ahead", [False, True])
def test_work_on_a_cancelled_prompt_stops_at_once_and_is_kept(ahead):
    toy = Toy(asynchronous=ahead)
    scheduler = Scheduler(toy)
    scheduler.submit([gone := reply(text(1000, 0), 5)])
    scheduler.advance()
    gone.cancelled, steps = True, len(toy.steps)
    assert scheduler.advance() == [gone]
    assert (len(toy.steps), scheduler.busy) == (steps, False)
    assert scheduler.cache.find(gone.prompt, 999)[1] == 64 * steps


def test_replies_submitted_together_start_writing_together():
    toy = Toy(asynchronous=True)
    scheduler = Scheduler(toy)
    scheduler.submit([reply(text(48, seed), 4) for seed in range(4)])
    run(scheduler)
    assert toy.steps == [[48, 16], [32, 32], [16, 48], *[[1] * 4] * 3]


def test_an_asynchronous_device_has_the_next_step_before_the_draws_are_read():
    toy = Toy(asynchronous=True)
    scheduler = Scheduler(toy)
    scheduler.submit([each := reply([1, 2], 5)])
    for tokens in range(1, 6):
        assert scheduler.advance() == [each]
        assert (len(each.token_ids), len(toy.steps)) == (tokens, min(tokens + 1, 5))


@pytest.mark.parametrize("ahead", [False, True])
def test_logits_that_are_not_finite_fail_their_own_reply_alone(ahead):
    scheduler = Scheduler(Toy(asynchronous=ahead))
    run(scheduler, bad := reply([1, POISON], 9), good := reply([1, 2], 9))
    assert isinstance(bad.error, NumericalError)
    assert good.token_ids == alone([1, 2], 9)


class Slow:
    """A constraint whose mask is late, and then fails."""

    complete, is_ready = False, False

    def ready(self):
        return self.is_ready

    def mask(self):
        raise InputError("too costly")


def test_a_late_or_failing_constraint_touches_no_other_reply():
    toy = Toy()
    scheduler = Scheduler(toy)
    late, other = reply([1, 2, 3], 9, constraint=Slow()), reply([4], 9)
    scheduler.submit([late])
    scheduler.submit([other])
    for _ in range(12):
        scheduler.advance()
    assert (other.token_ids, late.done) == (alone([4], 9), False)
    late.constraint.is_ready = True
    assert scheduler.advance() == [late]
    assert isinstance(late.error, InputError)
    assert_nothing_leaks(scheduler, toy.pages)


def test_a_fault_fails_every_open_reply_and_leaves_nothing_behind(monkeypatch):
    def fail(chunks):
        raise DeviceError("lost")

    toy = Toy(slots=1)
    scheduler = Scheduler(toy)
    scheduler.submit(replies := [reply([1], 9), reply([2], 9)])
    scheduler.advance()
    monkeypatch.setattr(toy, "submit", fail)
    with pytest.raises(DeviceError) as fault:
        scheduler.advance()
    assert [each.error for each in replies] == [fault.value] * 2
    assert_nothing_leaks(scheduler, toy.pages)
