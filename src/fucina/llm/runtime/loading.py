"""From a source to a model that is ready to run."""

from functools import partial

from fucina.device import Device, open_device
from fucina.errors import FormatError, format_bytes
from fucina.llm.artifact import Blueprint, discard_damaged, open_artifact, quant_of
from fucina.llm.compiler.passes import fuse
from fucina.llm.families import build_graph
from fucina.llm.gguf import GgufFile
from fucina.llm.kernels import backend_for
from fucina.llm.runtime.deployment import deploy
from fucina.llm.runtime.engine import Engine
from fucina.llm.runtime.memory import Limits, plan_memory
from fucina.llm.runtime.model import Model
from fucina.llm.runtime.placement import Placement
from fucina.llm.sources import GgufPath, SourceName, locate
from fucina.progress import log
from fucina.storage import cache_dir, require_disk


def load(
    source: SourceName,
    device: str = "auto",
    *,
    quant: str | None = None,
    kv: str = "f16",
    threads: int | None = None,
    context: int | None = None,
    deterministic: bool = False,
) -> Model:
    """Load a hub id, a checkpoint folder or a GGUF file.

    A checkpoint is compiled to `quant` (Q8_0 by default) the first time; a GGUF runs as it is.
    `context` defaults to the longest that the model allows and the device's memory holds.
    `deterministic` makes a GPU's logits the same bits for any batch and chunking, as the CPU's are.
    """
    limits = Limits(context, kv)
    opened = open_device(device, threads)
    try:
        engine, artifact = open_engine(source, quant, opened, limits, deterministic)
    except BaseException:
        opened.close()
        raise
    return Model(engine, artifact.metadata)


def open_engine(
    source: SourceName, quant: str | None, device: Device, limits: Limits, deterministic: bool
) -> tuple[Engine, GgufFile]:
    def admit(blueprint: Blueprint) -> None:
        """Refuse, before anything is downloaded or compiled, what would be refused after."""
        graph, stages = blueprint.source.graph, fuse(blueprint.source.graph)
        formats = {name: tensor.format for name, tensor in blueprint.tensors.items()}
        placement = Placement(stages, formats, backend_for(device, deterministic))
        plan_memory(stages, placement, limits, graph.context)
        require_disk(cache_dir("deployments"), blueprint.size() + placement.size)

    artifact = open_artifact(source, quant, admit=admit)
    try:
        return start_engine(artifact, device, limits, deterministic), artifact
    except FormatError:
        if not isinstance(locate(source), GgufPath) and discard_damaged(artifact.path):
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
        format_bytes(engine.placement.size),
        f"{engine.plan.context:,}",
    )
    return engine
