"""From a source to a model that is ready to run."""

from dataclasses import dataclass, replace
from functools import partial

from fucina.device import Device, open_device
from fucina.errors import FormatError, InputError
from fucina.llm.artifact import Blueprint, discard_damaged, open_artifact, quant_of
from fucina.llm.compiler.passes import fuse
from fucina.llm.families import build_graph
from fucina.llm.gguf import GgufFile
from fucina.llm.kernels import backend_for
from fucina.llm.runtime.deployment import deploy
from fucina.llm.runtime.engine import Engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.model import Model
from fucina.llm.runtime.parts import Planner
from fucina.llm.runtime.runtime import Origin, Runtime, Serving
from fucina.llm.runtime.split import offload_for
from fucina.llm.sources import Gguf, SourceName, at_revision, locate
from fucina.llm.sources.location import lasting_name
from fucina.llm.text import keys
from fucina.progress import log
from fucina.sizes import format_bytes
from fucina.storage import cache_dir, require_disk

_DRAFT_SEQUENCES = 8  # Guessing pays only in small batches.


@dataclass(frozen=True)
class LoadSettings:
    """The arguments of `load`, and what only a server sets."""

    device: str = "auto"
    quant: str | None = None
    kv: str = "f16"
    threads: int | None = None
    context: int | None = None
    deterministic: bool = False
    draft: SourceName | None = None
    lookup: bool = False
    gpu_memory: int | str | None = None
    chat_template: str | None = None
    """Jinja source that replaces the model's own templates."""
    memory: int | None = None
    """The most bytes that the model, its pool and its draft are planned for."""
    queue: int | None = None
    variants: tuple[str, ...] = ()
    """As `--variant` takes them."""
    may_split: bool = True
    """If not, a model that the GPU cannot hold is refused, whatever the other settings."""


def load(
    source: SourceName,
    device: str = "auto",
    *,
    quant: str | None = None,
    kv: str = "f16",
    threads: int | None = None,
    context: int | None = None,
    deterministic: bool = False,
    draft: SourceName | None = None,
    lookup: bool = False,
    revision: str | None = None,
    gpu_memory: int | str | None = None,
) -> Model:
    """Load a hub id, a checkpoint folder, a GGUF file or a registered name.

    A checkpoint is compiled to `quant` (Q8_0 by default) the first time; a GGUF runs as it is.
    `device` is `auto`, `cpu`, `cuda`, `webgpu` or `metal`, and `threads` are the CPU's.
    `kv` is the type of keys and values: `f16`, `f32` or `q8_0`.
    `context` defaults to the longest that the model allows and the device's memory holds.
    `deterministic` makes a GPU's logits the same bits for any batch and chunking, as the CPU's are.
    `draft`, a smaller model with the same vocabulary, and `lookup`, a search in the text so far,
    guess tokens that the model then checks several at a time. They change only the speed.
    `revision` is a hub model's branch, tag or commit.
    `gpu_memory`, in bytes or as in "8G", caps what a GPU holds; the CPU runs the rest of the model.
    """
    settings = LoadSettings(
        device=device,
        quant=quant,
        kv=kv,
        threads=threads,
        context=context,
        deterministic=deterministic,
        draft=draft,
        lookup=lookup,
        gpu_memory=gpu_memory,
    )
    return Model(open_runtime(at_revision(source, revision), settings))


def open_runtime(source: SourceName, settings: LoadSettings) -> Runtime:
    offload = offload_for(settings.device, settings.gpu_memory, settings.threads)
    limits = Limits(
        settings.context,
        settings.kv,
        memory=settings.memory,
        offload=offload if settings.may_split else None,
    )
    device = open_device(settings.device, settings.threads, settings.variants)
    try:
        engine, artifact = open_engine(
            source, settings.quant, device, limits, settings.deterministic
        )
        draft = None
        if settings.draft is not None:
            draft = _open_draft(settings.draft, engine, artifact, limits)
    except BaseException:
        device.close()
        raise
    metadata = dict(artifact.metadata)
    if settings.chat_template is not None:
        metadata = {k: v for k, v in metadata.items() if not k.startswith(keys.CHAT_TEMPLATE)}
        metadata[keys.CHAT_TEMPLATE] = settings.chat_template
    serving = Serving(draft, settings.lookup, settings.queue)
    return Runtime(engine, metadata, serving, Origin(lasting_name(source), artifact))


def _open_draft(source: SourceName, target: Engine, artifact: GgufFile, limits: Limits) -> Engine:
    """Load a draft in the memory that the target's plan leaves."""
    draft, plan = open_artifact(source), target.plan
    ours, theirs = (file.metadata.get(keys.TOKENS, []) for file in (artifact, draft))
    differing = sum(a != b for a, b in zip(ours, theirs, strict=False))
    if differing > len(ours) // 100:  # Models of one line may name a few special tokens apart.
        raise InputError(
            f"{source} cannot draft for this model: {differing:,} of their token ids stand for "
            "different text. A draft must have the same vocabulary."
        )
    # The target's pool and states take memory only as they fill, so the device calls them free.
    free = target.device.free_bytes() - plan.kv_bytes - plan.state_bytes
    if limits.memory is not None:
        free = min(free, limits.memory - plan.total_bytes)
    if (offload := limits.offload) and offload.gpu_memory is not None:
        offload = replace(offload, gpu_memory=offload.gpu_memory - plan.total_bytes)
    own = Limits(kv=limits.kv, sequences=_DRAFT_SEQUENCES, memory=max(free, 0), offload=offload)
    return start_engine(draft, target.device, own)


def open_engine(
    source: SourceName, quant: str | None, device: Device, limits: Limits, deterministic: bool
) -> tuple[Engine, GgufFile]:
    def admit(blueprint: Blueprint) -> None:
        """Refuse, before anything is downloaded or compiled, what would be refused after."""
        graph, stages = blueprint.source.graph, fuse(blueprint.source.graph)
        formats = {name: tensor.format for name, tensor in blueprint.tensors.items()}
        planner = Planner(stages, formats, limits, graph.context)
        parts = planner.layout(backend_for(device, deterministic)).parts
        packed = sum(placement.size for placement, _ in parts)
        require_disk(cache_dir("deployments"), blueprint.size() + packed)

    artifact = open_artifact(source, quant, admit=admit)
    try:
        return start_engine(artifact, device, limits, deterministic), artifact
    except FormatError:
        if not isinstance(locate(source), Gguf) and discard_damaged(artifact.path):
            artifact = open_artifact(source, quant, admit=admit)
            return start_engine(artifact, device, limits, deterministic), artifact
        raise


def start_engine(
    artifact: GgufFile, device: Device, limits: Limits, deterministic: bool = False
) -> Engine:
    graph = build_graph(artifact.metadata, artifact.tensors, str(artifact.path))
    formats = {name: tensor.format for name, tensor in artifact.tensors.items()}
    engine = Engine(
        graph, formats, backend_for(device, deterministic), partial(deploy, artifact), limits
    )
    log.info(
        "Model: %s, %s; context: %s tokens",
        quant_of(artifact.metadata, artifact.tensors),
        format_bytes(sum(part.placement.size for part in engine.parts)),
        f"{engine.plan.context:,}",
    )
    return engine
