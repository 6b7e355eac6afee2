"""Guesses tokens for the model to check several at a time, as far as that has been paying.

The model draws at each guessed position with the random number that the position has anyway, and
a guess counts only while it equals those draws. So guessing never changes what is drawn.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fucina.llm.runtime.scheduling.jobs import Job

MAX_GUESS = 15
_FIRST_PRICE = 0.15
"""What a guessed token is taken to cost, in plain ones, until that has been measured."""
_SAMPLES = 9
_FORGIVENESS = 0.99
"""Each step without a guess lowers a price by this factor, so that it is measured again in time."""


class Guesser(Protocol):
    def odds(self, job: Job) -> list[float]:
        """Return, cheaply, the chance of each next guess being right if those before it are."""

    def guess(self, counts: Mapping[Job, int]) -> dict[Job, list[int]]:
        """Return up to so many tokens for each job. `odds` has just been asked about them."""


def _recent() -> deque[float]:
    return deque(maxlen=_SAMPLES)


@dataclass(eq=False)
class _Source:
    guesser: Guesser
    costs: deque[float] = field(default_factory=_recent)
    """The seconds that a guessed token added to recent steps."""
    discount: float = 1.0


@dataclass(frozen=True)
class Wish:
    source: _Source
    counts: dict[Job, int]


class Speculator:
    """Asks the first of `guessers` whose guesses are worth their measured cost."""

    def __init__(self, guessers: Sequence[Guesser]) -> None:
        self._sources = [_Source(guesser) for guesser in guessers]
        self._plain: defaultdict[int, deque[float]] = defaultdict(_recent)
        """The seconds of recent steps without guesses, by their number of replies."""

    def wish(self, jobs: Sequence[Job]) -> Wish | None:
        """Return how many tokens to guess for which of a step's jobs, if for any."""
        if len(samples := self._plain[len(jobs)]) < 2:
            return None
        token_seconds = statistics.median_low(samples) / len(jobs)
        for source in self._sources:
            cost = statistics.median_low(source.costs) / token_seconds if source.costs else None
            price = source.discount * (_FIRST_PRICE if cost is None else cost)
            counts = {
                job: count
                for job in jobs
                if not (job.reply.constraint or job.marks)
                and (count := best_count(source.guesser.odds(job)[: job.reply.left - 1], price))
            }
            if counts:
                return Wish(source, counts)
            source.discount *= _FORGIVENESS
        return None

    def observe(self, replies: int, wish: Wish | None, guessed: int, seconds: float) -> None:
        """Take the time of a step that only wrote replies, the guessing for it included."""
        plain = self._plain[replies]
        if wish is None:
            plain.append(seconds)
        elif guessed and plain:
            wish.source.costs.append(max(0.0, seconds - statistics.median_low(plain)) / guessed)
            wish.source.discount = 1.0


def best_count(odds: Sequence[float], price: float) -> int:
    """Return how many guesses give most tokens a second, if each costs `price` plain tokens."""
    best, best_rate, chance, tokens = 0, 1.0, 1.0, 1.0
    for count, odd in enumerate(odds, 1):
        chance *= odd
        tokens += chance
        if (rate := tokens / (1 + price * count)) > best_rate:
            best, best_rate = count, rate
    return best
