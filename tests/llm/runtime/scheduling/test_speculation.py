import pytest

from fucina.llm.runtime.scheduling import Scheduler
from fucina.llm.runtime.scheduling.draft import Draft
from fucina.llm.runtime.scheduling.lookup import Lookup
from fucina.llm.runtime.scheduling.speculation import Speculator, best_count
from tests.llm.runtime.scheduling import toy

GUESSERS = {
    "lookup": Lookup,
    "draft": lambda: Draft(
        toy.Toy(rule=lambda history, _: toy.echoing(history, 0)), 2000, toy.VOCABULARY
    ),
}


class Priced(Speculator):
    """Replaces the clock: a step costs 1, and each guessed token `price` more."""

    def __init__(self, guesser, price):
        super().__init__([guesser])
        self._price = price

    def observe(self, replies, wish, guessed, seconds):
        super().observe(replies, wish, guessed, 1 + self._price * guessed)


def gain(guesser, rule, price, **kind):
    engine = toy.Toy(rule=rule, **kind)
    engine.max_outputs = 16
    scheduler = Scheduler(engine, Priced(GUESSERS[guesser](), price))
    toy.run(scheduler, reply := toy.reply(toy.text(60, 0), 600))
    assert reply.token_ids == toy.alone(reply.prompt, 600, rule=rule)
    return 600 / (len(engine.steps) + price * scheduler.counts.guessed_tokens)


@pytest.mark.parametrize("guesser", GUESSERS)
@pytest.mark.parametrize("kind", [{}, {"recurrent": True}, {"asynchronous": True}], ids=str)
def test_good_guesses_save_steps(guesser, kind):
    assert gain(guesser, toy.echoing, 0.05, **kind) > 1.6


@pytest.mark.parametrize("guesser", GUESSERS)
@pytest.mark.parametrize(("rule", "price"), [(toy.scrambled, 0.3), (toy.echoing, 1.5)])
def test_guessing_backs_off_where_guesses_are_wrong_or_dear(guesser, rule, price):
    assert gain(guesser, rule, price) > 0.95


def test_the_count_of_guesses_gives_most_tokens_for_their_cost():
    assert best_count([0.9] * 15, 0.01) == 15
    assert best_count([0.5] * 15, 0.15) == 2
    assert best_count([0.5] * 15, 0.5) == best_count([], 0) == 0
