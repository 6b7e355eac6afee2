"""From the command's arguments to the models that are served, each under one name."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fucina.device import open_device
from fucina.errors import FucinaError, InputError, StorageError
from fucina.llm.artifact.peek import peek
from fucina.llm.runtime.loading import LoadSettings, open_runtime
from fucina.llm.runtime.runtime import Runtime
from fucina.llm.server.models import Models, Served
from fucina.llm.sources import Folder, GgufPath, locate, registry
from fucina.llm.sources.location import lasting_name
from fucina.llm.text.template import MAX_TEMPLATE_CHARACTERS, check
from fucina.progress import log
from fucina.sizes import parse_size


def catalogue(sources: Sequence[str], settings: LoadSettings, unload_after: float | None) -> Models:
    """`settings.memory` is the budget of all the models together."""
    named: dict[str, str] = {}
    for source in sources or registry.entries():
        if (other := named.setdefault(name := _name_of(source), source)) != source:
            raise InputError(
                f"{other} and {source} would both be served as {name!r}. Register one under "
                "another name with `fucina models`."
            )
    if len(named) == 1:
        ((name, source),) = named.items()
        served = Served(name, partial(_open, source, settings, None), None, lasting_name(source))
        return Models([served], settings.memory, unload_after)
    several = []
    for name, source in named.items():
        try:
            several.append(_one_of_several(name, source, settings))
        except FucinaError as error:
            if sources:
                raise
            log.warning("%s is not served. %s", name, error)
    if not several:
        raise InputError("Name a model to serve, or register some with `fucina models`.")
    return Models(several, _budget(settings), unload_after)


def _one_of_several(name: str, source: str, settings: LoadSettings) -> Served:
    longest = peek(source).graph.context
    context = min(longest, settings.context or longest)
    own = replace(settings, context=settings.context and context)
    return Served(name, partial(_open, source, own, context), context, lasting_name(source))


def _name_of(source: str) -> str:
    """A name says nothing of the server's folders."""
    match None if registry.find(source) else locate(source):
        case GgufPath(path):
            return path.name.removesuffix(".gguf")
        case Folder(path):
            return path.resolve().name
    return source


def _open(
    source: str, settings: LoadSettings, whole: int | None, memory: int | None, shared: bool
) -> Runtime:
    """A model that shares the GPU is not split for that: the others are unloaded."""
    context = whole if shared else settings.context
    own = replace(settings, context=context, memory=memory, may_split=not shared)
    return open_runtime(source, own)


def _budget(settings: LoadSettings) -> int:
    """Asked once: pools fill slowly, so what is free later says nothing of what is promised."""
    with open_device(settings.device, settings.threads) as device:
        budget = settings.memory or device.free_bytes()
    if settings.gpu_memory is None or device.backend == "cpu":
        return budget
    return min(budget, parse_size(settings.gpu_memory, "--gpu-memory"))


def read_template(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(4 * MAX_TEMPLATE_CHARACTERS + 8)
        # JSON's rule for byte-order marks covers UTF-8, and the UTF-16 that PowerShell writes.
        source = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    if "messages" not in source:
        raise InputError(f"{path} is not a chat template: it never reads `messages`.")
    check(source)
    return source
