"""One run, in whichever process it is given to. It goes on from whatever its folder holds."""

import logging
import os
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fucina.device import open_device
from fucina.errors import ConflictError, FucinaError, StorageError
from fucina.progress import log, silenced
from fucina.splat.evaluation import evaluate
from fucina.splat.formats import RESULT_NAME, load_for_scene
from fucina.splat.kernels.variants import stages
from fucina.splat.sweep.ledger import LEDGER_NAME, Entry, Score
from fucina.splat.sweep.plan import Run, scored_scene
from fucina.splat.training.checkpoint import CHECKPOINT_NAME, load_checkpoint
from fucina.splat.training.run import train
from fucina.storage import locked

ATTEMPTS = 3
"""How many workers a run may lose before it counts as failed."""
LOCK_NAME = ".lock"
LOG_NAME = "log.txt"


@dataclass(frozen=True)
class Workplace:
    folder: Path
    """The sweep's, as an absolute path."""
    device: str
    threads: int | None


def perform(run: Run, place: Workplace) -> Entry:
    try:
        if not (place.folder / LEDGER_NAME).exists():
            raise StorageError(f"There is no sweep in {place.folder} on {socket.gethostname()}.")
        folder = place.folder / run.place
        # A worker that was given up for lost may still be writing its checkpoint.
        with locked(folder / LOCK_NAME), _logging_to(folder / LOG_NAME):
            return Entry(run, _train_and_score(run, folder, place))
    except (FucinaError, OSError, MemoryError) as error:
        return Entry(run, error=str(error) or "Out of memory.")
    except Exception:
        return Entry(run, error=traceback.format_exc())


def lost(run: Run) -> Entry:
    return Entry(run, error=f"Its worker died {ATTEMPTS} times. It may have run out of memory.")


def _train_and_score(run: Run, folder: Path, place: Workplace) -> Score:
    setup = run.setup
    if setup.with_current_edits() != setup:  # Its score would be listed under the old digest.
        raise ConflictError("A kernel's file has changed since the sweep began.")
    with silenced():  # `train` has the same to say.
        scene, views = scored_scene(run.source, setup)
    if views != run.views:
        raise ConflictError("The scene's views have changed since the sweep began.")
    first_step, seconds = setup.steps, 0.0
    if not (folder / RESULT_NAME).exists():
        resume = (folder / CHECKPOINT_NAME).exists()
        first_step = load_checkpoint(folder / CHECKPOINT_NAME)[0].step if resume else 0
        seconds = train(
            run.source,
            folder,
            steps=setup.steps,
            max_splats=setup.max_splats,
            seed=run.seed,
            max_resolution=setup.max_resolution,
            hold_out=True,
            exposure=setup.exposure,
            antialias=setup.antialias,
            variants=(*_defaults(place), *setup.kernels),
            resume=resume,
            device=place.device,
            threads=place.threads,
        ).seconds
    splats = load_for_scene(folder / RESULT_NAME)
    with open_device(place.device, place.threads) as device:
        scores = evaluate(device, splats, scene.views("test"), setup.background)
        return Score(scores.psnr, scores.ssim, len(splats.means), seconds, first_step, device.name)


def _defaults(place: Workplace) -> list[str]:
    """These override what an audit has stored: a run is what its setup says, on any machine."""
    with silenced(), open_device(place.device, place.threads) as device:
        return [f"{stage.name}={stage.variants[0].name}" for stage in stages(device.backend)]


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        log.info("Process %d on %s", os.getpid(), socket.gethostname())
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
