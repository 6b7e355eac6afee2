"""What a run leaves in its folder, and the care not to lose an earlier run's."""

from collections.abc import Iterable
from pathlib import Path

from fucina.errors import FucinaError, InputError, StorageError
from fucina.splat.bearings import Bearings
from fucina.splat.formats import FORMATS, RESULT_NAME, require_free, save
from fucina.splat.splats import Splats
from fucina.splat.training.checkpoint import CHECKPOINT_NAME
from fucina.storage import workshop


def check_output(folder: Path, resume: bool, overwrite: bool) -> None:
    """Refuse to lose earlier work unasked."""
    has_result, has_checkpoint = ((folder / n).exists() for n in (RESULT_NAME, CHECKPOINT_NAME))
    if resume and not has_checkpoint:
        reason = "its run has finished" if has_result else f"it has no {CHECKPOINT_NAME}"
        raise InputError(f"There is nothing to resume in {folder}: {reason}.")
    if (has_checkpoint or has_result) and not (resume or overwrite):
        unfinished = "an unfinished run, which `splat train --resume` continues"
        held = unfinished if has_checkpoint else RESULT_NAME
        raise InputError(f"{folder} holds {held}. Choose another folder, or use --overwrite.")


def require_writable(folder: Path) -> None:
    try:
        with workshop(folder):
            pass
    except OSError as error:
        raise StorageError(f"Could not write to {folder}: {error.strerror}.") from error


def export_paths(folder: Path, formats: Iterable[str], overwrite: bool) -> list[Path]:
    """Return the files for formats beside the `.ply`. One string may name several, by commas."""
    names = [name.strip().lower().lstrip(".") for name in ",".join(formats).split(",")]
    paths = []
    for name in dict.fromkeys(filter(None, names)):
        if name not in FORMATS:
            raise InputError(f"There is no format {name!r} to export: {', '.join(FORMATS)}.")
        if (path := (folder / RESULT_NAME).with_suffix(f".{name}")).name != RESULT_NAME:
            require_free(path, overwrite)
            paths.append(path)
    return paths


def write_results(folder: Path, exports: list[Path], splats: Splats, bearings: Bearings) -> int:
    """Return how many were written. The `.ply` comes first, so a failed export loses nothing."""
    count = save(folder / RESULT_NAME, splats, bearings)
    (folder / CHECKPOINT_NAME).unlink(missing_ok=True)
    for path in exports:
        try:
            save(path, splats, bearings)
        except FucinaError as error:
            mend = f"{folder / RESULT_NAME} is whole, and `splat convert` can try again."
            raise type(error)(f"{error} {mend}") from error
    return count
