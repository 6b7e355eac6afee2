"""`sweep.json`: each run of a sweep, and how it ended."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from fucina.errors import FormatError, InputError, StorageError, UnsupportedError
from fucina.splat.sweep.plan import Run
from fucina.storage import atomic_write

VERSION = 1
LEDGER_NAME = "sweep.json"
_MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Score:
    psnr: float
    ssim: float
    splats: int
    seconds: float
    """Of training, from `first_step` on."""
    first_step: int
    """Above 0 if the run went on from a checkpoint."""
    device: str


@dataclass(frozen=True)
class Entry:
    """A run with neither a score nor an error has not ended."""

    run: Run
    score: Score | None = None
    error: str | None = None


def ledger_fields(entries: Iterable[Entry]) -> dict[str, object]:
    return {"version": VERSION, "runs": [asdict(entry) for entry in entries]}


def write_ledger(folder: Path, entries: Iterable[Entry]) -> None:
    with atomic_write(folder / LEDGER_NAME) as file:
        file.write(json.dumps(ledger_fields(entries), indent=1).encode())


def read_ledger(place: Path) -> list[Entry]:
    """Read a sweep, given its folder or its file."""
    path = place / LEDGER_NAME if place.is_dir() else place
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(_MAX_BYTES))
        if fields["version"] > VERSION:
            raise UnsupportedError(
                f"{path} is a sweep of version {fields['version']}, and this release reads "
                f"version {VERSION}. Upgrade fucina."
            )
        return TypeAdapter(list[Entry]).validate_python(fields["runs"])
    except FileNotFoundError:
        raise InputError(f"There is no sweep at {place}.") from None
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(
            f"{path} is damaged, or is not the record of a sweep. Mend it, or give another folder."
        ) from error
