"""Prompt look-up: guesses that a text goes on as it did the last time it had the same ending."""

from bisect import bisect_right
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from fucina.llm.runtime.scheduling.jobs import Job
from fucina.llm.runtime.scheduling.speculation import MAX_GUESS

_ENDINGS = (2, 3, 6, 12)  # tokens
_FIRST_ODDS = (0.25, 0.4, 0.65, 0.9)
_LEARNING = 0.1


class _Search:
    """One job's text, its latest match, and how matches of each length have fared in it.

    Every match is scored against what the model then wrote, so learning takes no guess.
    """

    def __init__(self) -> None:
        self._text = ""  # A character for each token, since `str.rfind` is quick.
        self._odds = list(_FIRST_ODDS)
        self._matched = 0
        self.continuation: list[int] = []

    def odds(self, tokens: list[int]) -> list[float]:
        if written := tokens[len(self._text) :]:
            self._learn(written)
            self._text += "".join(map(chr, written))
            self._match(tokens)
        return [self._odds[self._kind(index)] for index in range(len(self.continuation))]

    def _kind(self, index: int) -> int:
        return bisect_right(_ENDINGS, self._matched + index) - 1

    def _learn(self, written: list[int]) -> None:
        for index, (guessed, token) in enumerate(zip(self.continuation, written, strict=False)):
            kind = self._kind(index)
            self._odds[kind] += _LEARNING * ((guessed == token) - self._odds[kind])
            if guessed != token:
                break

    def _match(self, tokens: list[int]) -> None:
        self.continuation, end = [], len(self._text) - 1
        for length in _ENDINGS:
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            self._matched, end = length, start + length
            # A match close to the end means a loop, which may well go round again.
            self.continuation = (tokens[end : end + MAX_GUESS] * MAX_GUESS)[:MAX_GUESS]


class Lookup:
    def __init__(self) -> None:
        self._searches: WeakKeyDictionary[Job, _Search] = WeakKeyDictionary()

    def odds(self, job: Job) -> list[float]:
        if job not in self._searches:
            self._searches[job] = _Search()
        return self._searches[job].odds(job.tokens)

    def guess(self, counts: Mapping[Job, int]) -> dict[Job, list[int]]:
        return {job: self._searches[job].continuation[:count] for job, count in counts.items()}
