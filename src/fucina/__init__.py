"""A native compiler and runtime for AI models.

Only the names in `__all__`, here and in `fucina.splat`, are public. They load on first use, so
that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fucina.errors import FucinaError
from fucina.version import VERSION

if TYPE_CHECKING:
    from fucina import splat
    from fucina.llm.compiling import compile_model as compile
    from fucina.llm.runtime.generation import Generation, Stream
    from fucina.llm.runtime.loading import load
    from fucina.llm.runtime.model import Model
    from fucina.llm.runtime.sessions.session import Session
    from fucina.llm.sources import load_tokenizer
    from fucina.llm.text import Tokenizer

__version__ = VERSION
__all__ = [
    "FucinaError",
    "Generation",
    "Model",
    "Session",
    "Stream",
    "Tokenizer",
    "compile",
    "load",
    "load_tokenizer",
    "splat",
]

_HOMES = {
    "Generation": ("fucina.llm.runtime.generation", "Generation"),
    "Model": ("fucina.llm.runtime.model", "Model"),
    "Session": ("fucina.llm.runtime.sessions.session", "Session"),
    "Stream": ("fucina.llm.runtime.generation", "Stream"),
    "Tokenizer": ("fucina.llm.text", "Tokenizer"),
    "compile": ("fucina.llm.compiling", "compile_model"),
    "load": ("fucina.llm.runtime.loading", "load"),
    "load_tokenizer": ("fucina.llm.sources", "load_tokenizer"),
}


def __getattr__(name: str) -> Any:
    if name == "splat":
        return import_module("fucina.splat")
    if name not in _HOMES:
        raise AttributeError(f"module 'fucina' has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(import_module(module), attribute)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
