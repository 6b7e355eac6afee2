"""An engine with no device. Its draws depend on all that a sequence's pages and state hold."""

import numpy as np

from fucina.llm.kernels.operations import NOT_FINITE, PAGE
from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.pages import PageBook
from fucina.llm.runtime.sampling import Sampler, Sampling

VOCABULARY = 50
POISON = 49
"""A sequence that holds this token has no finite logits."""


def scrambled(history, uniform):
    return hash((*history, uniform)) % POISON


def echoing(history, uniform):
    """Mostly repeats what came 20 tokens before."""
    return history[-20] if len(history) >= 20 and uniform < 0.9 else scrambled(history, uniform)


class Toy:
    max_tokens, max_outputs, max_adjustments = 64, 8, 1000

    def __init__(self, pages=64, slots=8, recurrent=False, asynchronous=False, rule=scrambled):
        self.pages, self.state = PageBook(pages, slots), self
        self.recurrent, self.asynchronous, self._rule = recurrent, asynchronous, rule
        self._pool, self._states, self._drawn = {}, {}, []
        self.steps = []
        """The lengths of each step's chunks."""

    def fork(self, source, length, slot=True):
        copy = self.pages.share(source, length, slot or self.recurrent)
        if self.recurrent:
            assert length == source.length
            self._states[copy.slot] = self._states.get(source.slot, ())
        return copy

    def submit(self, chunks):
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        draws = [draw for chunk in chunks for draw in chunk.draws]
        assert 0 < sum(self.steps[-1]) <= self.max_tokens
        assert len(draws) <= self.max_outputs
        assert sum(len(d.adjustments) for d in draws if d.adjustments is not None) <= 1000
        lengths = {chunk.sequence: chunk.sequence.length + len(chunk.tokens) for chunk in chunks}
        for target, source in self.pages.make_room(lengths):
            self._pool[target] = list(self._pool[source])
        self._drawn = drawn = [token for chunk in chunks for token in self._extend(chunk)]
        return lambda: drawn

    def logits(self, rows):
        return np.eye(VOCABULARY, dtype=np.float32)[self._drawn[rows]]

    def _extend(self, chunk):
        sequence, tokens = chunk.sequence, list(chunk.tokens)
        if chunk.fed is not None:
            tokens[0] = self._drawn[chunk.fed]
        state = (
            (*(self._states.get(sequence.slot) if sequence.length else ()), *tokens)
            if self.recurrent
            else ()
        )
        self._states[sequence.slot] = state
        for token in tokens:
            page = self._pool.setdefault(sequence.pages[sequence.length // PAGE], [None] * PAGE)
            page[sequence.length % PAGE] = token
            sequence.length += 1
        history = [t for page in sequence.pages for t in self._pool[page]][: sequence.length]
        assert not self.recurrent or list(state) == history
        for end, draw in enumerate(chunk.draws, sequence.length - len(chunk.draws) + 1):
            poisoned = POISON in history[:end]
            yield NOT_FINITE if poisoned else self._rule(history[:end], draw.uniform)


def reply(prompt, limit, seed=0, sampling=None, **more):
    sampler = Sampler(Sampling(seed=seed, **sampling or {}), prompt)
    return Reply(list(prompt), sampler, limit, **more)


def alone(prompt, limit, seed=0, stop_ids=(), rule=scrambled):
    """Return the right tokens, with no scheduler and no pages."""
    sampler, tokens = Sampler(Sampling(seed=seed), ()), []
    while len(tokens) < limit:
        token = rule([*prompt, *tokens], sampler.draw().uniform)
        if token in stop_ids:
            break
        tokens.append(token)
        sampler.accept(token)
    return tokens


def text(length, seed):
    return np.random.default_rng(seed).integers(POISON, size=length).tolist()


def run(scheduler, *replies):
    for each in replies:
        scheduler.submit([each])
    for _ in range(10_000):
        scheduler.advance()
        if not scheduler.busy:
            return
    raise AssertionError("the scheduler does not finish")


def assert_nothing_leaks(scheduler, book):
    assert not scheduler.busy
    scheduler.cache.clear()
    assert (book.free_pages, book.free_slots) == (book.pages, book.slots)
