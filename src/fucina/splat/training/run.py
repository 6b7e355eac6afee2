"""A whole run: from a scene on disk to a `.ply`, with progress and checkpoints."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fucina.device import open_device
from fucina.errors import CapacityError, InputError, StorageError
from fucina.evidence.stored import choose
from fucina.extras import needing
from fucina.progress import log, progress
from fucina.sizes import parse_size
from fucina.splat.bearings import Bearings
from fucina.splat.formats import RESULT_NAME
from fucina.splat.kernels.variants import JOB_NAME, stages
from fucina.splat.photos import SCENE_NAME, find_capture, posed_scene
from fucina.splat.scenes import MAX_RESOLUTION, Scene, View, load_scene, require_resolution
from fucina.splat.training import results
from fucina.splat.training.checkpoint import (
    CHECKPOINT_NAME,
    load_checkpoint,
    require_views,
    save_checkpoint,
)
from fucina.splat.training.recipe import Settings
from fucina.splat.training.targets import TargetPool
from fucina.splat.training.trainer import Snapshot, Trainer
from fucina.splat.viewer import PORT
from fucina.storage import require_disk

CHECKPOINT_SECONDS = 60.0
_PLY_BYTES_PER_SPLAT = 248
_TURN_SECONDS = 0.1  # Between looks at the bar, the clock, the viewer and Ctrl-C.


@dataclass(frozen=True)
class Result:
    path: Path
    """The `.ply`."""
    steps: int
    splats: int
    seconds: float
    """Of this call's training: without solving poses, compiling kernels or writing the result."""
    exports: tuple[Path, ...] = ()


def train(
    scene: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    steps: int | None = None,
    max_splats: int | None = None,
    seed: int | None = None,
    max_resolution: int | None = None,
    hold_out: bool | None = None,
    exposure: bool | None = None,
    antialias: bool | None = None,
    image_cache: int | str | None = None,
    frames: int | None = None,
    export: Iterable[str] = (),
    upright: bool = False,
    view: bool = False,
    port: int = PORT,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    threads: int | None = None,
    variants: Iterable[str] = (),
) -> Result:
    """Fit splats to a scene, a folder of photographs or a video, and write `output/splats.ply`.

    By default: 30,000 steps, seed 0, photographs of at most 1,920 pixels a side, and a limit on
    splats that follows from their pixels. `hold_out` keeps every 8th view out of a scene that has
    no split of its own. `variants` are written `stage=name`, and override those of an audit.

    `exposure` fits a gain for each photograph and colour. `antialias` trains with Mip-Splatting's
    2D filter. `image_cache` is the most memory for decoded photographs, in bytes or as `"2GB"`.
    `frames` is how many to take of a video. `export` names further formats to write, and `upright`
    levels and centres them all. `view` serves a live viewer on loopback, at `port`.

    With `resume`, the run in `output` goes on with its own settings. Ctrl-C or SIGTERM saves a
    checkpoint, and then raises `KeyboardInterrupt`.
    """
    folder = Path(output)
    checkpoint = folder / CHECKPOINT_NAME
    asked = _given(steps=steps, max_splats=max_splats, seed=seed)
    asked |= _given(exposure=exposure, antialias=antialias)
    cache_bytes = None if image_cache is None else parse_size(image_cache, "The image cache")
    settings = Settings(**asked)
    reading = _given(max_resolution=max_resolution, hold_out=hold_out, frames=frames)
    results.check_output(folder, resume, overwrite)
    exports = results.export_paths(folder, export, overwrite or resume)
    if view:
        with needing("viewer", "The viewer"):
            from fucina.splat.viewer.live import LiveView
    snapshot, source = load_checkpoint(checkpoint) if resume else (None, {})
    if snapshot:
        _require_same(checkpoint, asked | reading, asdict(snapshot.settings) | source)
    source = {"max_resolution": MAX_RESOLUTION, "hold_out": False} | source | reading

    with open_device(device, threads) as opened, ExitStack() as stack:
        flags = [variants] if isinstance(variants, str) else variants
        choices = choose(JOB_NAME, stages(opened.backend), opened, flags)
        loaded = _posed(Path(scene), folder, source, overwrite, threads)
        views = loaded.views("train")
        source["views"] = require_views(checkpoint, source, loaded)
        results.require_writable(folder)
        snapshot = snapshot or Snapshot.at_start(views, loaded.points, settings)
        targets = TargetPool(opened, views, choices["targets"] == "resident", cache_bytes)
        trainer = Trainer(opened, views, snapshot, choices, targets=targets)
        trainer.require_edits_used()
        del snapshot
        require_disk(folder / RESULT_NAME, _PLY_BYTES_PER_SPLAT * _likely_splats(trainer, views))
        live = (
            stack.enter_context(closing(LiveView(opened, trainer, loaded, port))) if view else None
        )
        log.info(
            "Training on %d views, from step %d with %d splats.",
            *(len(views), trainer.step, trainer.model.count),
        )
        if not targets.holds_all:
            log.info(
                "The image cache holds %d of them; --image-cache sets its size.", targets.slots
            )
        start, interrupted = time.perf_counter(), stack.enter_context(_deferred_interrupt())
        look = live.look if live else lambda loss: False
        _run_to_end(trainer, interrupted, lambda: _save(checkpoint, trainer, source), look)
        seconds = time.perf_counter() - start
        splats = trainer.model.splats()
        bearings = Bearings.of_cameras([view.camera for view in views], splats.means)
        final = bearings.levelled(splats) if upright else (splats, bearings)
        written = results.write_results(folder, exports, *final)
    return Result(folder / RESULT_NAME, trainer.step, written, seconds, tuple(exports))


def _posed(
    path: Path, folder: Path, source: dict[str, Any], overwrite: bool, threads: int | None
) -> Scene:
    """Load a scene, after solving its poses into `folder` if it has none."""
    resolution = require_resolution(source["max_resolution"])
    if capture := find_capture(path):
        path = folder / SCENE_NAME
        posed_scene(capture, path, resolution, source.get("frames"), overwrite, threads)
    return load_scene(path, resolution, source["hold_out"])


def _run_to_end(
    trainer: Trainer,
    interrupted: threading.Event,
    save: Callable[[], bool],
    look: Callable[[float], bool],
) -> None:
    """Train until the last step, or raise `KeyboardInterrupt`.

    `save` tells whether it wrote a checkpoint. `look` is shown the loss, and may ask for a pause.
    """
    saved_at, turn, loss = time.monotonic(), 1, math.nan
    with progress("Training", trainer.schedule.settings.steps - trainer.step) as advance:
        while not (trainer.finished or interrupted.is_set()):
            if look(loss):
                continue
            first, start = trainer.step, time.monotonic()
            trainer.advance(turn)
            now = time.monotonic()
            turn = int(np.clip(turn * _TURN_SECONDS / (now - start + 1e-9), 1, 2 * turn))
            loss = trainer.loss if math.isnan(loss) else 0.9 * loss + 0.1 * trainer.loss
            advance(trainer.step - first, f"loss {loss:.4f}, {trainer.model.count:,} splats")
            if now - saved_at >= CHECKPOINT_SECONDS and not trainer.finished:
                save()
                saved_at = time.monotonic()
    if not trainer.finished:
        if save():
            log.info("Stopped at step %d. The same command with --resume goes on.", trainer.step)
        raise KeyboardInterrupt


def _likely_splats(trainer: Trainer, views: Sequence[View]) -> int:
    """A generous --max-splats says nothing of how many there will be."""
    schedule = trainer.schedule
    usual = schedule.recipe.budget(Settings(schedule.settings.steps), [v.camera for v in views])
    return min(usual, schedule.settings.max_splats or usual)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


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
