"""A benchmark's figures, with what was run and where."""

from dataclasses import dataclass
from typing import Literal

from fucina.device import Device
from fucina.errors import InputError
from fucina.evidence.limits import read_bandwidth
from fucina.llm.artifact import quant_of
from fucina.llm.bench.measure import Speed, Workload, bytes_per_step, measure
from fucina.llm.bench.shapes import SHAPES, random_engine
from fucina.llm.gguf import Metadata
from fucina.llm.runtime.engine import Engine
from fucina.llm.runtime.loading import open_engine
from fucina.version import VERSION

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Subject:
    name: str
    weights: Literal["real", "random"]
    quant: str


@dataclass(frozen=True)
class Report:
    model: Subject
    device: str
    hardware: str
    workload: Workload
    speeds: dict[str, Speed]
    bytes_per_step: float
    """The weights, keys and values that a step of decoding must read."""
    device_bytes_per_second: float | None
    """How fast a kernel that does nothing else reads this device's memory. None for two devices."""
    split: str | None = None
    """What the CPU ran in place of the GPU."""
    fucina: str = VERSION
    version: int = FORMAT_VERSION


def bench_model(source: str, quant: str | None, device: Device, work: Workload) -> Report:
    engine, artifact = open_engine(source, quant, device, work.limits(), work.deterministic)
    subject = Subject(source, "real", quant_of(artifact.metadata, artifact.tensors))
    return _report(subject, engine, artifact.metadata, work)


def bench_shape(name: str, quant: str | None, device: Device, work: Workload) -> Report:
    if (shape := SHAPES.get(name.lower())) is None:
        raise InputError(f"There is no shape named {name!r}. Choose {', '.join(SHAPES)}.")
    subject = Subject(f"The shape of {shape.description}", "random", (quant or "Q8_0").upper())
    engine = random_engine(shape, subject.quant, device, work.limits(), work.deterministic)
    return _report(subject, engine, {}, work)


def _report(subject: Subject, engine: Engine, metadata: Metadata, work: Workload) -> Report:
    device, speeds = engine.device, measure(engine, metadata, work)
    hardware = " with ".join(part.device.name for part in reversed(engine.parts))
    bandwidth = read_bandwidth(device) if len(engine.parts) == 1 else None
    traffic = bytes_per_step(engine, work), bandwidth
    return Report(subject, device.backend, hardware, work, speeds, *traffic, engine.split)
