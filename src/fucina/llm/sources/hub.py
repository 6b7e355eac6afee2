"""Fetches from the Hugging Face hub, into the cache that other tools share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors
from huggingface_hub.utils.tqdm import tqdm

from fucina.errors import FucinaError, InputError, StorageError, UnsupportedError


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. `folder` holds those of its files that have been fetched."""

    repository: str
    folder: Path

    def header(self, name: str) -> dict[str, Any]:
        """Return the header of a safetensors file, without fetching the weights after it."""
        with _hub_errors(self.repository):
            remote = HfApi().parse_safetensors_file_metadata(
                self.repository, name, revision=self.folder.name
            )
        return {tensor: asdict(info) for tensor, info in remote.tensors.items()}

    def has(self, name: str) -> bool:
        with _hub_errors(self.repository):
            return name in HfApi().list_repo_files(self.repository, revision=self.folder.name)

    def fetch(self, name: str) -> None:
        with _hub_errors(self.repository):
            HfApi().hf_hub_download(self.repository, name, revision=self.folder.name)


def snapshot(repository: str, names: Sequence[str]) -> Snapshot:
    """Fetch those of some small files that the repository has. Offline, use the cached ones."""
    with _hub_errors(repository):
        folder = HfApi().snapshot_download(
            repository, allow_patterns=list(names), tqdm_class=_NoBar
        )
    if not any((Path(folder) / name).exists() for name in names):
        raise UnsupportedError(
            f"{repository} is not a checkpoint: it has no config.json. "
            "If it has GGUF files, download one (`hf download`) and give its path."
        )
    return Snapshot(repository, Path(folder))


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        raise _explain(repository, error) from error


def _explain(repository: str, error: Exception) -> FucinaError:
    # When the cache cannot stand in, the client reports that, and keeps the reason as the cause.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.GatedRepoError):
        return InputError(
            f"{repository} is gated. Accept its terms on its page, then run `hf auth login`."
        )
    refused = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403)
    if refused or isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
        return InputError(
            f"{repository!r} is not a file or folder here, nor a model that the hub lets you read. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return StorageError(f"{repository} is not in the hub's cache, and HF_HUB_OFFLINE is set.")
    reason = str(cause or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return StorageError(f"Could not fetch {repository} from the hub: {reason}.")
