"""Guesses with a smaller model, which has a scheduler and a prefix cache of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.sampling import Sampler, Sampling
from fucina.llm.runtime.scheduling.jobs import Job
from fucina.llm.runtime.scheduling.scheduler import Scheduler, Stepper
from fucina.llm.runtime.scheduling.speculation import MAX_GUESS

_FIRST_ODDS = 0.7
_LEARNING = 0.08
_PREFIXES = 32


@dataclass
class _Track:
    odds: float = _FIRST_ODDS
    position: int = 0
    guess: list[int] = field(default_factory=list)
    """The latest guess, for the tokens from `position` on."""


class Draft:
    """`context` is the draft's own, and `vocabulary` the number of ids that both models know."""

    def __init__(self, engine: Stepper, context: int, vocabulary: int) -> None:
        self._scheduler = Scheduler(engine, prefixes=_PREFIXES)
        self._context, self._vocabulary, self._chunk = context, vocabulary, engine.max_tokens
        self._tracks: WeakKeyDictionary[Job, _Track] = WeakKeyDictionary()

    def odds(self, job: Job) -> list[float]:
        track = self._tracks.setdefault(job, _Track())
        for guessed, token in zip(track.guess, job.tokens[track.position :], strict=False):
            track.odds += _LEARNING * ((guessed == token) - track.odds)
            if guessed != token:
                break
        track.guess = []
        return [track.odds] * min(MAX_GUESS, self._context - len(job.tokens))

    def guess(self, counts: Mapping[Job, int]) -> dict[Job, list[int]]:
        replies, room = {}, self._chunk
        for job, count in counts.items():
            # A draft that lags catches up a chunk at a time, so that no step takes long.
            known = self._scheduler.cache.find(job.tokens, len(job.tokens) - 1)[1]
            prompt = job.tokens[: known + room]
            if room and max(prompt[known:]) < self._vocabulary:
                limit = count if len(prompt) == len(job.tokens) else 1
                replies[job] = Reply(prompt, Sampler(Sampling(seed=0), ()), limit)
                room -= len(prompt) - known
        self._scheduler.submit(list(replies.values()))
        while self._scheduler.busy:
            self._scheduler.advance()
        guesses = {}
        for job, reply in replies.items():
            if len(reply.prompt) == len(job.tokens):
                guess = [min(token, self._vocabulary - 1) for token in reply.token_ids]
                track = self._tracks[job]
                track.position, track.guess, guesses[job] = len(job.tokens), guess, guess
        return guesses
