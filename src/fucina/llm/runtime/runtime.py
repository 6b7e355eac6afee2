"""A loaded model with its scheduler. The Python API, sessions and the server all stand on this."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from secrets import token_hex
from typing import Any

from fucina.errors import DeviceError, InputError, QueueFullError
from fucina.llm.artifact.record import header_is_intact
from fucina.llm.compiler.stages import TurnsStage
from fucina.llm.gguf import GgufFile, Metadata
from fucina.llm.kernels.operations import PAGE
from fucina.llm.runtime.engine import Engine
from fucina.llm.runtime.generation import Generation, Reply
from fucina.llm.runtime.lock import FairLock
from fucina.llm.runtime.requests import Requests
from fucina.llm.runtime.scheduling import Scheduler
from fucina.llm.runtime.scheduling.draft import Draft
from fucina.llm.runtime.scheduling.lookup import Lookup
from fucina.llm.runtime.scheduling.speculation import Guesser, Speculator
from fucina.progress import progress
from fucina.version import VERSION

_LONG_TEXT = 1024
"""A prompt of more tokens is read with a progress bar."""
_STALL_SECONDS = 2e-4


@dataclass(frozen=True)
class Serving:
    """How replies are scheduled."""

    draft: Engine | None = None
    lookup: bool = False
    queue: int | None = None
    """How many replies may wait, beyond those that can run. None sets no limit."""


@dataclass(frozen=True)
class Origin:
    name: str
    """What the user called the model."""
    artifact: GgufFile


@dataclass(frozen=True)
class Loaded:
    """All that holds a device's memory, which closing a runtime lets go of."""

    engine: Engine
    scheduler: Scheduler
    draft: Engine | None

    @property
    def engines(self) -> list[Engine]:
        return [self.engine, self.draft] if self.draft else [self.engine]


class Runtime(Requests):
    """It has no thread of its own: whoever calls `advance` runs a step for every open reply."""

    def __init__(
        self,
        engine: Engine,
        metadata: Metadata,
        serving: Serving | None = None,
        origin: Origin | None = None,
    ) -> None:
        super().__init__(metadata, engine.plan.context, engine.vocabulary)
        serving = serving or Serving()
        guessers: list[Guesser] = [Lookup()] if serving.lookup else []
        if draft := serving.draft:
            shared_ids = min(draft.vocabulary, self.vocabulary)
            guessers.append(Draft(draft, draft.plan.context, shared_ids))
        scheduler = Scheduler(engine, Speculator(guessers) if guessers else None)
        self.backend: str = engine.device.backend
        self.on_host = any(part.device.on_host for part in engine.parts)
        """Whether its steps keep this machine's processor busy."""
        self.name = origin.name if origin else ""
        self._origin = origin
        self.fault: DeviceError | None = None
        """The failure that has put the device out of use, if one has."""
        self._open: Loaded | None = Loaded(engine, scheduler, draft)
        self._queue = serving.queue
        self._engine_lock, self._submitting = FairLock(), threading.Lock()

    @cached_property
    def identity(self) -> dict[str, str]:
        """Names all that the bytes of a sequence's state depend on."""
        engine = self._loaded().engine
        ropes = [stage.rope for stage in engine.stages if isinstance(stage, TurnsStage)]
        return {
            "artifact": _content_name(self._origin.artifact) if self._origin else token_hex(),
            **engine.state.describe(),
            # Some models turn keys by other angles in a context past their original one.
            "context": str([self.context > r.original_context for r in ropes if r.long_divisors]),
            "release": VERSION,
        }

    @property
    def busy(self) -> bool:
        return (loaded := self._open) is not None and loaded.scheduler.busy

    def submit(self, replies: Sequence[Reply]) -> None:
        """Queue all of the replies, or none. It does not wait for a step."""
        with self._submitting:
            scheduler = self._loaded().scheduler
            if self.fault is not None:
                raise DeviceError(f"The device has failed. Load the model again. {self.fault}")
            most = None if self._queue is None else scheduler.roster.most_running + self._queue
            if most is not None and (count := scheduler.open_replies) + len(replies) > most:
                raise QueueFullError(
                    f"{count:,} replies are open, and the limit is {most:,}. Try again shortly."
                )
            scheduler.submit(replies)

    def cancel(self, reply: Reply) -> None:
        """Have the next step end the reply. It does not wait for that."""
        if not reply.done:
            reply.cancelled = True

    def advance(self, unless: Callable[[], bool] | None = None) -> list[Reply]:
        """Run a step, and return the replies that got tokens or ended.

        If the engine raises, every open reply has ended with that error.
        """
        with self.turn() as loaded:
            if unless and unless():  # Another thread's steps have done what the caller waits for.
                return []
            steps = loaded.scheduler.counts.steps
            try:
                changed = loaded.scheduler.advance()
            except DeviceError as error:
                self.fault = error
                raise
            stalled = not changed and steps == loaded.scheduler.counts.steps
        if stalled:  # On a constraint's mask, which another thread is computing.
            time.sleep(_STALL_SECONDS)
        return changed

    def finish(self, replies: Sequence[Reply]) -> list[Generation]:
        """Write the replies to their ends."""
        with self._running(replies):
            for reply in replies:
                while not reply.done:
                    self.advance(unless=lambda: reply.done)  # noqa: B023 (it is called at once)
                reply.result()  # Its error, if it has one, cancels the others at once.
        return [reply.result() for reply in replies]

    def pieces(self, reply: Reply) -> Generator[str, None, Generation]:
        """Write a reply as it is read. Closing the generator cancels it."""
        sent = 0
        with self._running([reply]):
            while not reply.done or sent < len(reply.pieces):
                if sent < len(reply.pieces):
                    sent += 1
                    yield reply.pieces[sent - 1]
                else:
                    self.advance(unless=lambda: reply.done or sent < len(reply.pieces))  # noqa: B023
        return reply.result()

    @contextmanager
    def turn(self) -> Iterator[Loaded]:
        """Lend the engine and its scheduler, between two steps."""
        with self._engine_lock.take():
            yield self._loaded()

    def warm_up(self) -> None:
        """Do now all that a first request would wait for: kernels, recordings and the tokenizer."""
        with self.turn() as loaded:
            for engine in loaded.engines:
                engine.record_all()
        self.finish([self.reply([0], {"max_tokens": 1})])

    def status(self) -> dict[str, Any]:
        """Return counts and the memory account. It does not wait for a step."""
        loaded = self._loaded()
        scheduler, book = loaded.scheduler, loaded.engine.pages
        parts = [(part.plan, engine.pages) for engine in loaded.engines for part in engine.parts]
        running = len(scheduler.roster.running)
        return {
            "device": loaded.engine.device.name,
            "context": self.context,
            "running": running,
            "waiting": max(0, scheduler.open_replies - running),
            "pool_tokens": book.pages * PAGE,
            "pool_tokens_used": (book.pages - book.free_pages) * PAGE,
            "counts": asdict(scheduler.counts),
            "memory": {
                "weight_bytes": sum(plan.weight_bytes for plan, _ in parts),
                "scratch_bytes": sum(plan.scratch_bytes for plan, _ in parts),
                "kv_planned_bytes": sum(plan.kv_bytes + plan.state_bytes for plan, _ in parts),
                "kv_touched_bytes": sum(p.kv_bytes // b.pages * b.high_water for p, b in parts),
            },
        }

    def close(self) -> None:
        """End the open replies, and free the model's memory and threads."""
        with self._engine_lock.take(), self._submitting:
            if (loaded := self._open) is not None:
                self._open = None
                loaded.scheduler.fail(_closed())
                for engine in loaded.engines:
                    engine.close()

    def _loaded(self) -> Loaded:
        if (loaded := self._open) is None:
            raise _closed()
        return loaded

    @contextmanager
    def _running(self, replies: Sequence[Reply]) -> Iterator[None]:
        """Submit replies, and cancel those that are unfinished after the block."""
        try:
            self.submit(replies)
            if len(replies) == 1 and len(replies[0].prompt) > _LONG_TEXT:
                self._read_with_bar(replies[0])
            yield
        finally:
            for reply in replies:
                self.cancel(reply)

    def _read_with_bar(self, reply: Reply) -> None:
        def read() -> bool:
            return reply.done or reply.read_tokens == len(reply.prompt)

        with progress("Reading the prompt", len(reply.prompt)) as show:
            while not read():
                shown = reply.read_tokens
                self.advance(unless=read)
                show(reply.read_tokens - shown)


def _closed() -> InputError:
    return InputError("This model has been closed. Load it again.")


def _content_name(artifact: GgufFile) -> str:
    """Name a file's weights without reading them: by its own digests, or else by its place."""
    if header_is_intact(artifact):
        return str(artifact.metadata["fucina.artifact.header_digest"])
    return ascii((str(artifact.path.resolve()), artifact.stamp))
