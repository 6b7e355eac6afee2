"""A benchmark's figures, with what was run and where."""

from dataclasses import dataclass
from typing import Literal

from fucina.device import Device
from fucina.errors import InputError
from fucina.llm.artifact import quant_of
from fucina.llm.bench.measure import Speed, Workload, measure, weight_bytes_per_token
from fucina.llm.bench.shapes import SHAPES, random_engine
from fucina.llm.runtime.loading import admit_artifact, start_engine
from fucina.version import VERSION

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    model: str
    weights: Literal["real", "random"]
    quant: str
    kv: str
    device: str
    hardware: str
    workload: Workload
    weight_bytes_per_token: float
    speeds: dict[str, Speed]
    fucina: str = VERSION
    version: int = FORMAT_VERSION


def bench_model(source: str, quant: str | None, kv: str, device: Device, work: Workload) -> Report:
    limits = work.limits(kv)
    artifact = admit_artifact(source, quant, device)
    engine = start_engine(artifact, device, limits)
    quant = quant_of(artifact.metadata, artifact.tensors)
    figures = weight_bytes_per_token(engine), measure(engine, artifact.metadata, work)
    return Report(source, "real", quant, kv, device.backend, device.name, work, *figures)


def bench_shape(name: str, quant: str | None, kv: str, device: Device, work: Workload) -> Report:
    if (shape := SHAPES.get(name.lower())) is None:
        raise InputError(f"There is no shape named {name!r}. Choose {', '.join(SHAPES)}.")
    quant = (quant or "Q8_0").upper()
    engine = random_engine(shape, quant, device, work.limits(kv))
    label = f"The shape of {shape.description}"
    figures = weight_bytes_per_token(engine), measure(engine, {}, work)
    return Report(label, "random", quant, kv, device.backend, device.name, work, *figures)
