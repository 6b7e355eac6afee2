"""A whole run: from a scene on disk to a `.ply`, with progress and checkpoints."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fucina.device import open_device
from fucina.errors import CapacityError, InputError, StorageError
from fucina.evidence.stored import choose
from fucina.progress import log, progress
from fucina.splat.formats import RESULT_NAME, write_ply
from fucina.splat.kernels.variants import JOB_NAME, stages
from fucina.splat.scenes import MAX_RESOLUTION, View, load_scene
from fucina.splat.training.checkpoint import (
    CHECKPOINT_NAME,
    load_checkpoint,
    require_views,
    save_checkpoint,
)
from fucina.splat.training.recipe import Settings
from fucina.splat.training.trainer import Snapshot, Trainer
from fucina.storage import require_disk, workshop

CHECKPOINT_SECONDS = 60.0
_PLY_BYTES_PER_SPLAT = 248
_TURN_SECONDS = 0.25  # Between looks at the bar, the clock and Ctrl-C.


@dataclass(frozen=True)
class Result:
    path: Path
    """The `.ply`."""
    steps: int
    splats: int
    seconds: float
    """Of this call's training: without compiling kernels or writing the result."""


def train(
    scene: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    steps: int | None = None,
    max_splats: int | None = None,
    seed: int | None = None,
    max_resolution: int | None = None,
    hold_out: bool | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    threads: int | None = None,
    variants: Iterable[str] = (),
) -> Result:
    """Fit splats to a scene, and write `output/splats.ply`.

    By default: 30,000 steps, seed 0, photographs of at most 1,920 pixels a side, and a limit on
    splats that follows from their pixels. `hold_out` keeps every 8th view out of a scene that has
    no split of its own. `variants` are written `stage=name`, and override those of an audit.

    With `resume`, the run in `output` goes on with its own settings. Ctrl-C or SIGTERM saves a
    checkpoint, and then raises `KeyboardInterrupt`.
    """
    folder = Path(output)
    checkpoint = folder / CHECKPOINT_NAME
    asked = _given(steps=steps, max_splats=max_splats, seed=seed)
    settings = Settings(**asked)
    reading = _given(max_resolution=max_resolution, hold_out=hold_out)
    check_output(folder, resume, overwrite)
    snapshot, source = load_checkpoint(checkpoint) if resume else (None, {})
    if snapshot:
        _require_same(checkpoint, asked | reading, asdict(snapshot.settings) | source)
    source = {"max_resolution": MAX_RESOLUTION, "hold_out": False} | source | reading
    loaded = load_scene(scene, source["max_resolution"], source["hold_out"])
    views = loaded.views("train")
    source["views"] = require_views(checkpoint, source, loaded)

    with open_device(device, threads) as opened:
        flags = [variants] if isinstance(variants, str) else variants
        choices = choose(JOB_NAME, stages(opened.backend), opened, flags)
        _require_writable(folder)
        snapshot = snapshot or Snapshot.at_start(views, loaded.points, settings)
        trainer = Trainer(opened, views, snapshot, choices)
        trainer.require_edits_used()
        del snapshot
        require_disk(folder / RESULT_NAME, _PLY_BYTES_PER_SPLAT * _likely_splats(trainer, views))
        log.info(
            "Training on %d views, from step %d with %d splats.",
            *(len(views), trainer.step, trainer.model.count),
        )
        start = time.perf_counter()
        with _deferred_interrupt() as interrupted:
            _run_to_end(trainer, interrupted, lambda: _save(checkpoint, trainer, source))
            seconds = time.perf_counter() - start
            if not trainer.finished:
                raise KeyboardInterrupt
            write_ply(folder / RESULT_NAME, trainer.model.splats())
            checkpoint.unlink(missing_ok=True)
    return Result(folder / RESULT_NAME, trainer.step, trainer.model.count, seconds)


def _run_to_end(trainer: Trainer, interrupted: threading.Event, save: Callable[[], bool]) -> None:
    """Train until the last step or an interrupt. `save` tells whether it wrote a checkpoint."""
    saved_at, turn, loss = time.monotonic(), 1, None
    with progress("Training", trainer.schedule.settings.steps - trainer.step) as advance:
        while not (trainer.finished or interrupted.is_set()):
            first, start = trainer.step, time.monotonic()
            trainer.advance(turn)
            now = time.monotonic()
            turn = int(np.clip(turn * _TURN_SECONDS / (now - start + 1e-9), 1, 2 * turn))
            loss = trainer.loss if loss is None else 0.8 * loss + 0.2 * trainer.loss
            advance(trainer.step - first, f"loss {loss:.4f}, {trainer.model.count:,} splats")
            if now - saved_at >= CHECKPOINT_SECONDS and not trainer.finished:
                save()
                saved_at = time.monotonic()
    if not trainer.finished and save():
        log.info("Stopped at step %d. To go on, run the same command with --resume.", trainer.step)


def _likely_splats(trainer: Trainer, views: Sequence[View]) -> int:
    """A generous --max-splats says nothing of how many there will be."""
    schedule = trainer.schedule
    usual = schedule.recipe.budget(Settings(schedule.settings.steps), [v.camera for v in views])
    return min(usual, schedule.settings.max_splats or usual)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def check_output(folder: Path, resume: bool, overwrite: bool) -> None:
    """Refuse to lose earlier work unasked."""
    has_result, has_checkpoint = ((folder / n).exists() for n in (RESULT_NAME, CHECKPOINT_NAME))
    if resume and not has_checkpoint:
        reason = "its run has finished" if has_result else f"it has no {CHECKPOINT_NAME}"
        raise InputError(f"There is nothing to resume in {folder}: {reason}.")
    if (has_checkpoint or has_result) and not (resume or overwrite):
        held = "an unfinished run, which --resume continues" if has_checkpoint else RESULT_NAME
        raise InputError(f"{folder} holds {held}. Choose another folder, or use --overwrite.")


def _require_writable(folder: Path) -> None:
    try:
        with workshop(folder):
            pass
    except OSError as error:
        raise StorageError(f"Could not write to {folder}: {error.strerror}.") from error


def _require_same(checkpoint: Path, asked: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in asked.items():
        if saved.get(name) != value:
            raise InputError(
                f"{checkpoint} is of a run with {name} {saved.get(name)}, not {value}. "
                "Leave that setting out to go on with it."
            )


def _save(checkpoint: Path, trainer: Trainer, source: dict[str, Any]) -> bool:
    try:
        save_checkpoint(checkpoint, trainer.snapshot(), source)
    except (CapacityError, StorageError) as error:
        log.warning("%s Any earlier checkpoint is kept.", error)
        return False
    return True


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM only set the event, so that a step is never left half done.

    A second one acts at once. A program's own handlers are left alone.
    """
    interrupted = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    defaults: dict[int, Any] = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
    }
    usual = {
        n: action for n, action in defaults.items() if on_main and signal.getsignal(n) is action
    }

    def restore() -> None:
        for number, action in usual.items():
            signal.signal(number, action)

    def note(*_: object) -> None:
        interrupted.set()
        restore()

    for number in usual:
        signal.signal(number, note)
    try:
        yield interrupted
    finally:
        restore()
