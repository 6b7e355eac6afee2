"""Runs as Ray tasks, each in a new worker, with a GPU of its own where there are GPUs."""

import signal
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fucina.cluster.connection import connected
from fucina.cluster.shares import divide
from fucina.cluster.workers import require_alike, warn_if_taken, worker_options
from fucina.progress import log
from fucina.splat.sweep.ledger import LEDGER_NAME, Entry
from fucina.splat.sweep.plan import Run
from fucina.splat.sweep.work import ATTEMPTS, Workplace, lost, perform

_CHECKPOINT_SECONDS = 60  # How long the tasks of a sweep that is stopped may take to save.


def on_ray(address: str, runs: Sequence[Run], place: Workplace) -> Generator[Entry, None, None]:
    with connected(address, place.threads or 1) as nodes:
        share = divide(nodes, place.device, place.threads, wanted=len(runs), needed=1)
        inputs = (path for run in runs for path in (Path(run.source), *run.setup.files))
        require_alike(filter(share.places, nodes), inputs, place.folder / LEDGER_NAME, "--output")
        at_once = min(len(runs), sum(map(share.places, nodes)))
        log.info("Training %d at a time, on Ray, with %s each.", at_once, share)
        warn_if_taken(share, 1)
        yield from _as_tasks(runs, replace(place, threads=share.threads), worker_options(share))


def _as_tasks(
    runs: Sequence[Run], place: Workplace, options: dict[str, Any]
) -> Generator[Entry, None, None]:
    import ray

    task = ray.remote(max_calls=1, max_retries=0, **options)(_perform)
    pending: dict[Any, Run] = {task.remote(run, place): run for run in runs}
    deaths: Counter[Run] = Counter()
    try:
        while pending:
            for result in ray.wait(list(pending), timeout=1)[0]:
                run = pending.pop(result)
                try:
                    yield ray.get(result)
                except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
                    yield Entry(run, error=str(error))
                except ray.exceptions.RayError:
                    log.warning("The worker of %s has died.", run)
                    deaths[run] += 1
                    if deaths[run] < ATTEMPTS:
                        pending[task.remote(run, place)] = run
                    else:
                        yield lost(run)
    finally:
        for result in reversed(pending):  # Those that wait go first, or they would start.
            ray.cancel(result)
        if pending:
            ray.wait(list(pending), num_returns=len(pending), timeout=_CHECKPOINT_SECONDS)


def _perform(run: Run, place: Workplace) -> Entry:
    # Ray cancels a task as if by Ctrl-C, which a node that began as a background job ignores.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return perform(run, place)
