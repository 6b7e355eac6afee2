"""Bounded reading of the JSON in a checkpoint."""

import json
from pathlib import Path
from typing import Any

from fucina.errors import FormatError, StorageError
from fucina.sizes import format_bytes

MAX_JSON_BYTES = 32 * 2**20


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(min(path.stat().st_size, MAX_JSON_BYTES) + 1)
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    if len(data) > MAX_JSON_BYTES:
        raise FormatError(f"{path} is larger than the limit, {format_bytes(MAX_JSON_BYTES)}.")
    return parse_json(data, str(path))


def parse_json(data: bytes, origin: str) -> dict[str, Any]:
    """Parse an object. Given bytes, `json` itself deals with a BOM and with UTF-16."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{origin} is not valid JSON: {error}. Mend or replace it.") from error
    if not isinstance(value, dict):
        raise FormatError(f"{origin} must hold a JSON object. Mend or replace it.")
    return value
