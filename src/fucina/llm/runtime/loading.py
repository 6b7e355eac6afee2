"""From a source to a model that is ready to run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fucina.device import Device, open_device
from fucina.errors import CapacityError, format_bytes
from fucina.llm.artifact import open_artifact, quant_of
from fucina.llm.families import build_graph
from fucina.llm.gguf import GgufFile
from fucina.llm.kernels import backend_for
from fucina.llm.runtime.deployment import deploy
from fucina.llm.runtime.engine import Engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.model import Model
from fucina.llm.sources import SourceName
from fucina.progress import log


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
    with closed_on_error(open_device(device, threads)) as opened:
        artifact = admit_artifact(source, quant, opened)
        return Model(start_engine(artifact, opened, limits, deterministic), artifact.metadata)


def admit_artifact(source: SourceName, quant: str | None, device: Device) -> GgufFile:
    """Open a source as an artifact, but download nothing that the device could not hold."""

    def admit(size: int) -> None:
        if size > (free := device.free_bytes()):
            raise CapacityError(
                f"This model's weights need {format_bytes(size)}, but the device has "
                f"{format_bytes(free)} free. Use a smaller quantisation or model."
            )

    return open_artifact(source, quant, admit=admit)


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


@contextmanager
def closed_on_error(device: Device) -> Iterator[Device]:
    try:
        yield device
    except BaseException:
        device.close()
        raise
