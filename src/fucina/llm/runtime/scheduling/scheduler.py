"""Continuous batching: each step takes a token of every reply, and chunks of the prompts."""

import time
from collections import abc, deque
from dataclasses import dataclass, field, replace
from typing import Protocol

from fucina.device.buffer import Array
from fucina.errors import FucinaError
from fucina.llm.kernels.operations import NOT_FINITE
from fucina.llm.runtime.engine import Chunk, Submitted, no_choice
from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.pages import Sequence
from fucina.llm.runtime.sampling import GREEDY
from fucina.llm.runtime.scheduling.admission import Roster
from fucina.llm.runtime.scheduling.budget import Room, share_step
from fucina.llm.runtime.scheduling.jobs import Job
from fucina.llm.runtime.scheduling.prefixes import MAX_PREFIXES, PrefixCache, State
from fucina.llm.runtime.scheduling.speculation import Speculator, Wish


class Stepper(Protocol):
    """What the scheduler needs of an `Engine`."""

    max_tokens: int
    max_outputs: int
    max_adjustments: int
    asynchronous: bool

    @property
    def state(self) -> State: ...

    def submit(self, chunks: abc.Sequence[Chunk]) -> Submitted: ...

    def logits(self, rows: slice = ...) -> Array: ...


@dataclass
class Counts:
    """Totals since the start."""

    steps: int = 0
    read_tokens: int = 0
    """Those that were computed in prompts, or again after a preemption."""
    generated_tokens: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


@dataclass(slots=True)
class _Work:
    """A job's part in a step. Its draws are the `rows` of the step's."""

    job: Job
    rows: slice
    chooses: bool
    """Whether it reaches the end of the job's tokens, and so draws the next."""
    guess: abc.Sequence[int]
    snapshot: Sequence | None
    """The recurrent state from before a guess."""


@dataclass
class _Flight:
    """A submitted step whose draws have not been collected."""

    started: float
    wish: Wish | None
    only_writes: bool
    """Whether it reads no prompt. Only such a step's time tells what guessing costs."""
    works: dict[Job, _Work] = field(default_factory=dict)
    read: Submitted = field(init=False)


class Scheduler:
    """Any thread may `submit`, and cancel a reply by its flag. All else is for one at a time."""

    def __init__(
        self, engine: Stepper, speculator: Speculator | None = None, prefixes: int = MAX_PREFIXES
    ) -> None:
        self.counts = Counts()
        self._engine, self._speculator, self._prefixes = engine, speculator, prefixes
        self._state = engine.state
        self._inbox: deque[list[Job]] = deque()
        self._begin()

    def _begin(self) -> None:
        self.cache = PrefixCache(self._state, self._prefixes)
        self.roster = Roster(self._state, self.cache, self._engine.max_outputs)
        self._flight: _Flight | None = None
        self._changed: dict[Reply, None] = {}

    @property
    def open_replies(self) -> int:
        unseen = sum(map(len, self._inbox.copy()))
        return unseen + len(self.roster.waiting) + len(self.roster.running)

    @property
    def busy(self) -> bool:
        return bool(self._inbox or self.roster.waiting or self.roster.running)

    def submit(self, replies: abc.Sequence[Reply]) -> None:
        batch = object()
        self._inbox.append([Job(reply, batch, list(reply.prompt)) for reply in replies])

    def advance(self) -> list[Reply]:
        """Finish one step, if any job can run. Return the replies that got tokens or ended.

        An asynchronous device gets the next step first, and takes this one's draws from its own
        memory, so it never waits for the host. If the engine fails, every open reply does.
        """
        try:
            self._take_in()
            if flight := self._flight or self._launch(None):
                ahead = self._engine.asynchronous and not any(j.needs_host for j in flight.works)
                self._flight = self._launch(flight) if ahead and not flight.wish else None
                self._collect(flight)
        except BaseException as error:
            self.fail(error)
            raise
        if not self.roster.running:
            self._flight = None
        changed, self._changed = list(self._changed), {}
        return changed

    def fail(self, error: BaseException) -> None:
        """End every open reply with `error`, and forget all that the device holds."""
        jobs = [*self.roster.running, *self.roster.waiting]
        while self._inbox:
            jobs += self._inbox.popleft()
        for job in jobs:
            job.reply.end(error)
        self._state.pages.clear()
        self._begin()

    def _take_in(self) -> None:
        roster = self.roster
        while self._inbox:
            roster.waiting += self._inbox[0]
            self._inbox.popleft()  # Only now, so that other threads never see too few replies.
        for job in [job for job in roster.waiting if job.reply.cancelled or job.reply.done]:
            roster.waiting.remove(job)
            self._end(job)
        for job in [job for job in roster.running if job.reply.cancelled]:
            roster.retire(job)
            self._end(job)
        roster.admit()

    def _end(self, job: Job, error: FucinaError | None = None) -> None:
        job.reply.end(error)
        self._changed[job.reply] = None

    def _launch(self, before: _Flight | None) -> _Flight | None:
        """Submit a step. With the one `before` still out, only if that takes no waiting."""
        started, engine = time.perf_counter(), self._engine
        while True:
            room = Room(engine.max_tokens, engine.max_outputs, engine.max_adjustments)
            shares = share_step(self.roster.running, room)
            if self.roster.find_pages(_lengths(shares)):
                break
            if before:
                return None
            self.roster.preempt()
            self.counts.preemptions += 1
        if not shares:
            return None
        writes = all(job.decoding for job in shares)
        wish = self._speculator.wish(list(shares)) if self._speculator and writes else None
        if wish and before:
            return None
        guesses = self._guesses(wish, shares, room) if wish else {}
        flight, chunks, row = _Flight(started, wish, writes), [], 0
        for job, count in shares.items():
            try:
                chunk = self._chunk(job, count, guesses.get(job, ()), before)
            except FucinaError as error:  # From its constraint.
                self.roster.retire(job)
                self._end(job, error)
                continue
            rows = slice(row, row + len(chunk.draws))
            row = rows.stop
            flight.works[job] = self._work(job, rows, count, guesses.get(job, ()))
            chunks.append(chunk)
        return self._submit(flight, chunks) if chunks else None

    def _guesses(self, wish: Wish, shares: dict[Job, int], room: Room) -> dict[Job, list[int]]:
        """Return the guesses that the step's `room` and the pool can take."""
        counts = {}
        for job, wanted in wish.counts.items():
            adjustments = job.reply.sampler.adjustment_count + wanted
            if count := min(wanted, room.tokens, room.draws, room.adjustments // adjustments):
                counts[job] = count
                room.tokens, room.draws = room.tokens - count, room.draws - count
                room.adjustments -= count * adjustments
        longer = {job: share + counts.get(job, 0) for job, share in shares.items()}
        snapshots = len(counts) if self._state.recurrent else 0  # Each makes a page shared.
        if self._state.pages.slots <= snapshots or not self.roster.find_pages(
            _lengths(longer), snapshots
        ):
            return {}
        return wish.source.guesser.guess(counts)

    def _chunk(
        self, job: Job, count: int, guess: abc.Sequence[int], before: _Flight | None
    ) -> Chunk:
        reply, start = job.reply, job.sequence.length
        tokens = job.tokens[start : start + count]
        # An observer needs logits, which come only with a draw. Those tokens are thrown away.
        draws = [GREEDY] * max(0, start + count - job.first_draw)
        if count < job.unread:
            return Chunk(job.sequence, tokens, draws)
        if guess:
            return Chunk(job.sequence, [*tokens, *guess], reply.sampler.draws_along(guess))
        draws[-1] = reply.sampler.draw(ahead=job.undrawn)
        if reply.constraint:
            draws[-1] = replace(draws[-1], mask=reply.constraint.mask())
        if before and job.undrawn:  # The device puts the last step's draw in place of the 0.
            return Chunk(job.sequence, [0], draws, fed=before.works[job].rows.start)
        return Chunk(job.sequence, tokens, draws)

    def _work(self, job: Job, rows: slice, count: int, guess: abc.Sequence[int]) -> _Work:
        snapshot = None
        if guess and self._state.recurrent:
            self.cache.free_slot()
            snapshot = self._state.fork(job.sequence, job.sequence.length)
        self.counts.read_tokens += 0 if job.decoding else count
        return _Work(job, rows, count == job.unread, guess, snapshot)

    def _submit(self, flight: _Flight, chunks: list[Chunk]) -> _Flight:
        flight.read = self._engine.submit(chunks)
        self.counts.steps += 1
        for job, work in flight.works.items():
            job.undrawn += work.chooses
            job.reply.read_tokens = min(job.sequence.length, len(job.reply.prompt))
            if job.sequence.length in job.marks:
                job.marks.remove(job.sequence.length)
                self.cache.keep(job.tokens, job.sequence)
        return flight

    def _collect(self, flight: _Flight) -> None:
        drawn = flight.read()
        for job, work in flight.works.items():
            if job.reply.done:  # It ended while this step was ahead.
                continue
            try:
                self._take(work, drawn[work.rows])
            except FucinaError as error:
                self._end(job, error)
            if work.guess:
                self._undo_wrong_guesses(work)
            if job.reply.done:
                self.roster.retire(job, keep=job.reply.error is None)
        if self._flight:
            self._flight.started = time.perf_counter()
        if self._speculator and flight.only_writes:
            guessed = sum(len(work.guess) for work in flight.works.values())
            seconds = time.perf_counter() - flight.started
            self._speculator.observe(len(flight.works), flight.wish, guessed, seconds)

    def _take(self, work: _Work, drawn: list[int]) -> None:
        """`drawn` has the draws for an observer, the next token, and one after each guess."""
        job, reply = work.job, work.job.reply
        scored = len(drawn) - work.chooses - len(work.guess)
        if NOT_FINITE in drawn[: scored + 1]:
            raise no_choice()
        logits = self._engine.logits(work.rows) if reply.observer and drawn else None
        if reply.observer and logits is not None:
            for row in logits[:scored]:
                reply.observer.observe(row, job.tokens[reply.observer.position + 1])
        job.undrawn -= work.chooses
        for index, token in enumerate(drawn[scored:]):
            if token == NOT_FINITE:
                raise no_choice()
            job.tokens.append(token)
            self.counts.generated_tokens += bool(reply.left)
            self._changed[reply] = None
            reply.take(token, None if logits is None else logits[scored + index])
            if reply.done or index == len(work.guess) or token != work.guess[index]:
                break
            self.counts.accepted_tokens += 1

    def _undo_wrong_guesses(self, work: _Work) -> None:
        job, book = work.job, self._state.pages
        self.counts.guessed_tokens += len(work.guess)
        right = len(job.tokens) - 1
        if work.snapshot is None:
            book.rewind(job.sequence, right)
        elif job.sequence.length == right:
            book.close(work.snapshot)
        else:  # The next step reads the right guesses again.
            book.close(job.sequence)
            job.sequence = work.snapshot


def _lengths(shares: dict[Job, int]) -> dict[Sequence, int]:
    return {job.sequence: job.sequence.length + count for job, count in shares.items()}
