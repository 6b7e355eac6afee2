"""Looks at a model before it is loaded, at the least cost."""

from contextlib import suppress

from fucina.llm.artifact.cache import DAMAGE, cached_artifacts
from fucina.llm.sources import Gguf, GgufPath, Source, SourceName, locate, open_source


def peek(model: SourceName) -> Source:
    """A checkpoint that has been compiled is known by its artifact, and so needs no hub."""
    location = locate(model)
    for path in () if isinstance(location, Gguf) else cached_artifacts(location):
        with suppress(*DAMAGE):
            return open_source(GgufPath(path))
    return open_source(location)
