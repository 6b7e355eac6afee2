"""Where models come from: the hub, a checkpoint's folder, or a GGUF file."""

from fucina.llm.sources.location import (
    Folder,
    Gguf,
    GgufPath,
    HubGguf,
    HubId,
    Location,
    SourceName,
    at_revision,
    file_path,
    locate,
)
from fucina.llm.sources.source import Source, fetch_gguf, gguf_header, load_tokenizer, open_source

__all__ = [
    "Folder",
    "Gguf",
    "GgufPath",
    "HubGguf",
    "HubId",
    "Location",
    "Source",
    "SourceName",
    "at_revision",
    "fetch_gguf",
    "file_path",
    "gguf_header",
    "load_tokenizer",
    "locate",
    "open_source",
]
