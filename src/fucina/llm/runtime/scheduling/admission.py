"""Which jobs hold a sequence and which wait: admission in order of arrival, and preemption."""

from collections import deque
from collections.abc import Mapping

from fucina.device.buffer import ceil_div
from fucina.llm.kernels.operations import PAGE
from fucina.llm.runtime.pages import Sequence
from fucina.llm.runtime.scheduling.jobs import Job
from fucina.llm.runtime.scheduling.prefixes import PrefixCache, State, common_length

_WORTH_SHARING = 2 * PAGE
"""Fewer tokens than this are computed twice rather than waited for."""
_PROMPT_TAIL = 16
"""Recurrent state is kept from so far before a prompt's end, since the next turn's prompt may
spell the opening of this reply in another way."""


class Roster:
    def __init__(self, state: State, cache: PrefixCache, most_running: int) -> None:
        self._state, self._book, self._cache = state, state.pages, cache
        # With recurrent state, each running job may need a second slot for a snapshot.
        slots = max(1, self._book.slots // 2) if state.recurrent else self._book.slots
        self.most_running = min(most_running, slots)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        """In order of admission."""

    def admit(self) -> None:
        """Start waiting jobs until one does not fit. Those that await a prefix are passed over."""
        for job in list(self.waiting):
            if len(self.running) >= self.most_running:
                return
            if not self._awaits_prefix(job) and not self._start(job):
                return

    def retire(self, job: Job, keep: bool = True) -> None:
        """Take a job's sequence away. Unless `keep` is false, later prompts may reuse it."""
        self.running.remove(job)
        sequence, job.sequence = job.sequence, self._book.open(slot=False)
        job.marks.clear()
        if sequence.length > len(job.tokens):  # A step that is ahead has read an unseen token.
            keep = keep and not self._state.recurrent
            self._book.rewind(sequence, len(job.tokens))
        if keep:
            self._cache.adopt(job.tokens, sequence)
        else:
            self._book.close(sequence)

    def preempt(self) -> None:
        """Send the youngest job back. What the cache cannot keep of it is computed again."""
        job = self.running[-1]
        self.retire(job)
        self.waiting.appendleft(job)

    def find_pages(self, lengths: Mapping[Sequence, int], spare: int = 0) -> bool:
        """Take pages from the cache until sequences can grow to `lengths`. Tell if they can."""
        while (lack := self._book.needed(lengths) + spare - self._book.free_pages) > 0:
            if not self._cache.shrink(lack):
                return False
        return True

    def _awaits_prefix(self, job: Job) -> bool:
        """Have a running job share the beginning that it has in common with this one."""
        if job.awaits and job.awaits[1] in job.awaits[0].marks:
            return True
        job.awaits, opening = None, job.tokens[:_WORTH_SHARING]
        alike = {
            other: common_length(other.tokens, job.tokens, job.first_draw)
            for other in self.running
            if other.tokens[:_WORTH_SHARING] == opening
        }
        if self._state.recurrent:
            alike = {other: n for other, n in alike.items() if other.sequence.length < n}
        if not alike:
            return False
        other = max(alike, key=alike.__getitem__)
        if alike[other] < self._cache.find(job.tokens, job.first_draw)[1] + _WORTH_SHARING:
            return False
        if other.sequence.length >= alike[other]:
            self._cache.keep(other.tokens[: alike[other]], other.sequence)
            return False
        other.marks.add(alike[other])
        job.awaits = other, alike[other]
        return True

    def _start(self, job: Job) -> bool:
        self._cache.free_slot()
        prefix, saved = self._cache.find(job.tokens, job.first_draw)
        if not self._fits(job, prefix.sequence.pages[: saved // PAGE] if prefix else []):
            return False
        if self._state.recurrent:
            # Where two prompts have parted, a third is likely to part as well.
            parting = self._cache.longest_match(job.tokens, job.first_draw)
            marks = parting, len(job.reply.prompt) - _PROMPT_TAIL
            job.marks = {mark for mark in marks if mark >= saved + PAGE}
        job.sequence = self._cache.resume(prefix, saved) if prefix else self._book.open()
        job.reply.start(saved)
        self.waiting.remove(job)
        self.running.append(job)
        return True

    def _fits(self, job: Job, shared: list[int]) -> bool:
        """Leave every job a page to grow into, so that none is preempted as soon as it starts."""

        def pages(each: Job) -> int:
            return ceil_div(len(each.tokens), PAGE) + 1

        wanted = pages(job) + sum(map(pages, self.running))
        if wanted <= self._book.pages or not self.running:
            return True
        held = [shared, *(each.sequence.pages for each in self.running)]
        counted_twice = sum(map(len, held)) - len(set().union(*held))
        return wanted - counted_twice <= self._book.pages
