"""Shares one step's tokens among the running jobs."""

from collections.abc import Sequence
from dataclasses import dataclass

from fucina.llm.runtime.scheduling.jobs import Job

_MIXED_PART = 4
"""While replies are being written, a step is cut to this part, so that they keep flowing."""


@dataclass
class Room:
    """What a step can still take."""

    tokens: int
    draws: int
    adjustments: int

    def grant(self, job: Job, tokens: int) -> int:
        """Take up to `tokens` of what `job` has not read. Return how many it gets."""
        start = job.sequence.length
        for mark in job.marks:
            tokens = min(tokens, mark - start)
        adjustments = job.reply.sampler.adjustment_count
        tokens = min(tokens, job.unread, self.tokens, job.first_draw - start + self.draws)
        if tokens == job.unread and not (adjustments <= self.adjustments and _may_draw(job)):
            tokens -= 1  # The last token brings the draw, so it waits for a later step.
        self.tokens -= tokens
        self.draws -= max(0, start + tokens - job.first_draw)
        self.adjustments -= adjustments if tokens == job.unread else 0
        return tokens


def share_step(running: Sequence[Job], room: Room) -> dict[Job, int]:
    """Return how many tokens each job reads, and take them from `room`.

    Replies being written come first. The oldest prompt gets at least half of the rest, so it is
    never starved, and the shortest ones get the other half, so they pass a huge one.
    """
    readers = [job for job in running if job.unread and not job.decoding]
    # Replies submitted together start writing together: their prompts are then read in full steps.
    held = {job.batch for job in readers}
    writers = [
        job
        for job in running
        if job.decoding
        and job.reply.left > job.undrawn
        and (job.drawn > 1 or job.batch not in held)
    ]
    if writers:
        room.tokens = max(room.tokens // _MIXED_PART, min(room.tokens, 2 * len(writers)))
    shares = {job: room.grant(job, 1) for job in writers}
    if readers:
        oldest, *others = readers
        reserved = min(oldest.unread, room.tokens - room.tokens // 2)
        for job in sorted(others, key=lambda job: job.unread):
            if job.unread < oldest.unread:
                shares[job] = room.grant(job, room.tokens - reserved)
        for job in readers:
            if job not in shares:
                shares[job] = room.grant(job, room.tokens)
    return {job: count for job, count in shares.items() if count}


def _may_draw(job: Job) -> bool:
    return job.reply.constraint is None or job.reply.constraint.ready()
