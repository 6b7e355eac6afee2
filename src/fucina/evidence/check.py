"""Runs check cases. They go to other processes, so that a kernel's crash is a finding like any."""

import io
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Literal

from fucina.device import Device
from fucina.device.host import usable_cores
from fucina.errors import FucinaError, InputError
from fucina.evidence.gates import Gate
from fucina.evidence.harness import Harness
from fucina.evidence.records import without_folders
from fucina.evidence.variants import Choices
from fucina.evidence.workload import Case, Job, Scope
from fucina.progress import progress

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

CASE_SECONDS = 600
"""A case that takes longer is taken to hang."""
_MOST_PROCESSES = 6
_CRASHES = {getattr(signal, f"SIG{name}", None) for name in ("SEGV", "BUS", "ILL", "FPE", "ABRT")}

Outcome = Literal["passed", "failed", "could not run", "compiled"]


@dataclass(frozen=True)
class Result:
    """Of one case. `kernels` are those that it launched."""

    job: str
    case: str
    scope: Scope
    variants: Mapping[str, str]
    outcome: Outcome
    detail: str = ""
    kernels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Task:
    job: Job
    case: Case
    base: Choices
    """The variants of the stages that the case leaves open, and any edited kernels."""

    def run(self, device: Device) -> Result:
        harness = Harness(device, self.base.but(self.case.variants))
        outcome: Outcome = "passed"
        detail = ""
        try:
            with harness.part():
                detail = self.case.run(harness) or ""
            if not harness.launched:
                outcome, detail = "could not run", "It launched no kernel."
            elif not device.runs_kernels:
                outcome, detail = "compiled", ""
        except AssertionError as error:
            outcome, detail = "failed", str(error)
        except (FucinaError, MemoryError, OSError) as error:
            outcome, detail = "could not run", str(error) or "Out of memory."
        except Exception as error:  # Wrong values from a kernel can upset the host in any way.
            outcome, detail = "failed", f"{type(error).__name__}: {error}"
        return self.result(outcome, detail, sorted(harness.launched))

    def result(self, outcome: Outcome, detail: str, kernels: Sequence[str] = ()) -> Result:
        case, detail = self.case, without_folders(detail)
        scope = "compiled only" if outcome == "compiled" else case.scope
        return Result(self.job.name, case.name, scope, case.variants, outcome, detail, [*kernels])


Plan = Callable[[], tuple[Device, Sequence[Task]]]
"""Opens a device and lists the tasks, the same ones in any process. It must pickle."""


def run_apart(plan: Plan, tasks: Sequence[Task], processes: int | None = None) -> list[Result]:
    """Run the `tasks` that `plan` gives. After a failure, a process is trusted no further."""
    # Most of the time goes into compiling, which two threads of a core share well.
    processes = processes or min(2 * usable_cores(), os.cpu_count() or 1, _MOST_PROCESSES)
    waiting = deque(range(len(tasks)))
    results: dict[int, Result] = {}
    workers: list[_Worker] = []
    try:
        with progress("Checking", len(tasks)) as advance:
            while waiting or workers:
                while waiting and len(workers) < processes:
                    workers.append(_Worker(plan))
                    workers[-1].give(waiting.popleft())
                wait([worker.pipe for worker in workers], timeout=1)
                for worker in [*workers]:
                    if result := worker.result(tasks[worker.index]):
                        results[worker.index] = result
                        advance(1, result.case)
                        if waiting and result.outcome != "failed" and worker.process.is_alive():
                            worker.give(waiting.popleft())
                        else:
                            workers.remove(worker)
                            worker.stop()
    finally:
        for worker in workers:
            worker.stop()
    return [results[index] for index in range(len(tasks))]


def gate_of_edits(results: Sequence[Result], edited: Collection[str]) -> Gate:
    """Judge edited kernels, given by name, by the cases that ran with them."""
    for result in results:
        if result.outcome == "failed":
            return Gate("the references", "failed", f"{result.case}: {result.detail}")
    for result in results:
        if result.outcome == "could not run":
            raise InputError(f"The check of {result.case} could not run. {result.detail}")
    count = sum(not set(result.kernels).isdisjoint(edited) for result in results)
    return Gate("the references", "passed", f"{count} cases ran the edited kernel")


class _Worker:
    def __init__(self, plan: Plan) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(plan, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, index: int) -> None:
        self.index, self._deadline = index, time.monotonic() + CASE_SECONDS
        with suppress(OSError):  # `result` reports a process that has died.
            self.pipe.send(index)

    def result(self, task: Task) -> Result | None:
        """Return None while the task is still running."""
        if not self.pipe.poll():
            late = time.monotonic() > self._deadline
            return task.result("failed", f"It did not end in {CASE_SECONDS} s.") if late else None
        try:
            answer: Result | str = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            code = self.process.exitcode or 0
            if -code in _CRASHES:
                return task.result("failed", f"It crashed: {signal.strsignal(-code)}.")
            return task.result("could not run", f"Its process ended with status {code}.")
        return task.result("could not run", answer) if isinstance(answer, str) else answer

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(plan: Plan, pipe: "Connection[Result | str, int]") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent sees to that.
    sys.stderr = io.StringIO()  # Notices and bars are the parent's too.
    with suppress(EOFError, BrokenPipeError):
        try:
            device, tasks = plan()
        except (FucinaError, MemoryError, OSError) as error:
            while True:  # No task can run, and each gets the reason.
                pipe.recv()
                pipe.send(str(error))
        while True:
            pipe.send(tasks[pipe.recv()].run(device))
