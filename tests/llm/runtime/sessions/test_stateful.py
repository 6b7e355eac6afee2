"""Random work on several sessions in a pool that is too small for them, against a plain model."""

import itertools

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from fucina.device.cpu import CpuDevice
from fucina.errors import ContextError
from fucina.llm.gguf import read_gguf
from fucina.llm.runtime.loading import start_engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.runtime import Origin, Runtime, Serving
from fucina.llm.runtime.sessions.session import Turn
from fucina.llm.runtime.sessions.store import SessionStore

OPTIONS = {"max_tokens": 100, "ignore_eos": True, "temperature": 1.0}
PICK = st.integers(0, 99)


def test_no_mix_of_turns_leaks_a_page_or_changes_a_reply(tiny_gguf):
    artifact, names, preemptions = read_gguf(tiny_gguf), map(str, itertools.count()), []
    engine, oracle = (start_engine(artifact, CpuDevice(threads=1), Limits()) for _ in range(2))
    book = engine.pages
    book.pages = 8  # One context.

    class Sessions(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.runtime = Runtime(engine, artifact.metadata, Serving(), Origin("tiny", artifact))
            self.store = SessionStore(self.runtime)
            self.history, self.on_disk, self.open = {}, {}, {}
            for seed in range(4):
                session = self.store.open(next(names))
                session.configure(seed=seed, **OPTIONS)
                self.history[session] = [session._conversation]

        def idle(self, pick):
            idle = [session for session in self.history if session not in self.open]
            return idle[pick % len(idle)]

        some_idle = precondition(lambda self: len(self.open) < len(self.history))

        @some_idle
        @rule(pick=PICK, words=st.integers(1, 15))
        def send(self, pick, words):
            session = self.idle(pick)
            try:
                self.open[session] = Turn(session, f"{pick} " + "iron " * words, {})
            except ContextError:
                return
            self.runtime.submit([self.open[session].reply])

        @rule(steps=st.sampled_from([1, 5, 60, 110]))
        def advance(self, steps):
            for _ in range(steps):
                self.runtime.advance()
            for session, turn in list(self.open.items()):
                if turn.reply.done:
                    assert turn.reply.token_ids == self.alone(session, turn.reply)
                    self.open.pop(session).commit()
                    self.history[session].append(session._conversation)

        def alone(self, session, reply):
            oracle.pages.clear()
            fresh, sampler = Runtime(oracle, artifact.metadata), self.history[session][-1].sampler
            twin = fresh.reply(reply.prompt, OPTIONS | {"seed": sampler.seed})
            twin.sampler.position = sampler.position
            return fresh.finish([twin])[0].token_ids

        @precondition(lambda self: self.open)
        @rule(pick=PICK)
        def cancel(self, pick):
            self.open.pop(list(self.open)[pick % len(self.open)]).close()

        @precondition(lambda self: self.open)
        @rule()
        def preempt(self):
            with self.runtime.turn() as loaded:
                if loaded.scheduler.roster.running:
                    loaded.scheduler.roster.preempt()

        @rule(pick=PICK)
        def fork(self, pick):
            session = list(self.history)[pick % len(self.history)]
            self.history[session.fork(next(names))] = list(self.history[session])

        @some_idle
        @rule(pick=PICK)
        def rewind(self, pick):
            session = self.idle(pick)
            if session.turns:
                session.rewind()
                self.history[session].pop()

        @rule(pick=PICK)
        def save(self, pick):
            session = list(self.history)[pick % len(self.history)]
            session.save()
            self.on_disk[session] = list(self.history[session])

        @some_idle
        @rule(pick=PICK)
        def restore(self, pick):
            if (session := self.idle(pick)) in self.on_disk:
                session.restore()
                self.history[session] = list(self.on_disk[session])

        @invariant()
        def sessions_change_only_as_told(self):
            assert all(s._conversation == states[-1] for s, states in self.history.items())

        @invariant()
        def every_used_page_has_a_holder(self):
            scheduler = self.runtime._loaded().scheduler
            holders = [*scheduler.roster.running, *scheduler.cache]
            held = {page for holder in holders for page in holder.sequence.pages}
            assert len(held) == book.pages - book.free_pages

        def teardown(self):
            for _ in range(100):
                if self.runtime.busy:
                    self.advance(20)
            assert not self.runtime.busy
            scheduler = self.runtime._loaded().scheduler
            preemptions.append(scheduler.counts.preemptions)
            scheduler.cache.clear()
            assert (book.free_pages, book.free_slots) == (book.pages, book.slots)

    quick = settings(max_examples=25, stateful_step_count=40, suppress_health_check=HealthCheck)
    run_state_machine_as_test(Sessions, settings=quick)
    assert sum(preemptions) > 0  # The pool did run out by itself.
