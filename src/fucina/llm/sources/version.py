"""The version of an artifact's own keys, which is checked before anything else in it is read."""

from fucina.errors import FormatError, UnsupportedError
from fucina.llm.gguf import Metadata

FORMAT_VERSION = 1
VERSION_KEY = "fucina.artifact.version"


def require_known_version(metadata: Metadata, origin: str) -> None:
    version = metadata.get(VERSION_KEY, FORMAT_VERSION)
    if not str(version).isdecimal():
        raise FormatError(
            f"{origin} is damaged: {VERSION_KEY!r} is not a number. Compile it again."
        )
    if int(version) > FORMAT_VERSION:
        raise UnsupportedError(
            f"{origin} is an artifact of version {version}, and this fucina reads up to version "
            f"{FORMAT_VERSION}. Upgrade fucina, or compile the model again."
        )
