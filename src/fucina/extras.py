"""Heavy libraries that only some commands need."""

from collections.abc import Iterator
from contextlib import contextmanager

from fucina.errors import UnsupportedError


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that says what to install."""
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(
            f'{purpose} needs the {extra} extra ({error}). In a clone: pip install ".[{extra}]"'
        ) from error
