"""GGUF files: a bounded reader and a streaming writer. Neither knows any model."""

from fucina.llm.gguf.layout import Metadata, TensorInfo, lay_out
from fucina.llm.gguf.reader import GgufFile, read_gguf
from fucina.llm.gguf.writer import encode_header, gguf_size, write_gguf

__all__ = [
    "GgufFile",
    "Metadata",
    "TensorInfo",
    "encode_header",
    "gguf_size",
    "lay_out",
    "read_gguf",
    "write_gguf",
]
