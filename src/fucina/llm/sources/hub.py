"""Fetches from the Hugging Face hub, into the cache that other tools share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from fucina.errors import FucinaError, InputError, StorageError

_TIMEOUT = 30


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

    def names(self) -> list[str]:
        with _hub_errors(self.repository):
            return HfApi().list_repo_files(self.repository, revision=self.folder.name)

    def fetch(self, name: str) -> None:
        with _hub_errors(self.repository):
            HfApi().hf_hub_download(self.repository, name, revision=self.folder.name)

    def read(self, name: str, first: int, end: int) -> bytes:
        """Return a range of a file's bytes, without fetching the rest."""
        with _hub_errors(self.repository):
            url = hf_hub_url(self.repository, name, revision=self.folder.name)
            headers = build_hf_headers() | {"range": f"bytes={first}-{end - 1}"}
            with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT) as response:
                if response.is_error:
                    response.read()
                hf_raise_for_status(response)
                data = bytearray()
                start = first if response.status_code == 206 else 0  # A mirror may send it all.
                for piece in response.iter_bytes():
                    data += piece
                    if start + len(data) >= end:
                        return bytes(data[first - start : end - start])
            raise OSError(f"{name} is shorter than the hub says")


def snapshot(repository: str, revision: str | None, names: Sequence[str]) -> Snapshot:
    """Fetch those of some small files that the repository has. Offline, use the cached ones."""
    with _hub_errors(repository, revision):
        folder = HfApi().snapshot_download(
            repository, revision=revision, allow_patterns=list(names), tqdm_class=_NoBar
        )
    return Snapshot(repository, Path(folder))


def listing(repository: str, revision: str | None) -> tuple[Snapshot, dict[str, int]]:
    """Return a commit, and the size of each file by its path there. This fetches no file."""
    with _hub_errors(repository, revision):
        found = HfApi().model_info(
            repository, revision=revision, files_metadata=True, timeout=_TIMEOUT
        )
    sizes = {file.rfilename: file.size or 0 for file in found.siblings or ()}
    return Snapshot(repository, _home(repository) / "snapshots" / str(found.sha)), sizes


def cached_folder(repository: str, revision: str | None) -> Path:
    """Return where the hub's cache has whatever was last fetched of a revision, by any tool."""
    commit = revision or "main"
    with suppress(OSError, ValueError):
        commit = (_home(repository) / "refs" / commit).read_text().strip()
    return _home(repository) / "snapshots" / commit


def _home(repository: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / f"models--{repository.replace('/', '--')}"


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _hub_errors(repository: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        raise _explain(repository, revision, error) from error


def _explain(repository: str, revision: str | None, error: Exception) -> FucinaError:
    # When the cache cannot stand in, the client reports that, and keeps the reason as the cause.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.GatedRepoError):
        return InputError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return InputError(f"{repository} has no branch, tag or commit {revision or 'main'!r}.")
    refused = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403)
    if refused or isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
        return InputError(
            f"{repository!r} is not a file or folder here, nor a model that the hub lets you read. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if isinstance(cause, errors.OfflineModeIsEnabled):
        name = f"{repository}@{revision}" if revision else repository
        return StorageError(f"{name} is not in the hub's cache, and HF_HUB_OFFLINE is set.")
    reason = str(cause or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return StorageError(f"Could not fetch {repository} from the hub: {reason}.")
