"""Where models come from: the hub, a checkpoint's folder, or a GGUF file."""

from fucina.llm.sources.location import Folder, GgufPath, HubId, Location, SourceName, locate
from fucina.llm.sources.source import Source, load_tokenizer, open_source

__all__ = [
    "Folder",
    "GgufPath",
    "HubId",
    "Location",
    "Source",
    "SourceName",
    "load_tokenizer",
    "locate",
    "open_source",
]
