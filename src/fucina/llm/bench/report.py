"""A benchmark's figures, as a record of what was run and where."""

from dataclasses import dataclass, replace

from fucina.device import Device
from fucina.evidence.contention import watch
from fucina.evidence.limits import read_bandwidth
from fucina.evidence.records import Machine, Record
from fucina.evidence.workload import Subject
from fucina.llm.bench.measure import Speed, Workload, bytes_per_step, measure
from fucina.llm.bench.random_weights import random_engine
from fucina.llm.bench.shapes import find_shape
from fucina.llm.bench.subjects import model_subject, shape_subject
from fucina.llm.gguf import Metadata
from fucina.llm.kernels.variants import JOB_NAME, choose
from fucina.llm.runtime.engine import Engine
from fucina.llm.runtime.loading import open_engine


@dataclass(frozen=True)
class Report:
    workload: Workload
    speeds: dict[str, Speed]
    bytes_per_step: float
    """The weights, keys and values that a step of decoding must read."""
    device_bytes_per_second: float | None
    """How fast a kernel that does nothing else reads this device's memory. None for two devices."""
    split: str | None = None
    """What the CPU ran in place of the GPU."""


def bench_model(source: str, quant: str | None, device: Device, work: Workload) -> Record:
    engine, artifact = open_engine(source, quant, device, work.limits(), work.deterministic)
    return _record(model_subject(source, artifact), engine, artifact.metadata, work)


def bench_shape(name: str, quant: str | None, device: Device, work: Workload) -> Record:
    shape, quant = find_shape(name), (quant or "Q8_0").upper()
    engine = random_engine(shape, quant, device, work.limits(), work.deterministic)
    return _record(shape_subject(shape, quant), engine, {}, work)


def _record(subject: Subject, engine: Engine, metadata: Metadata, work: Workload) -> Record:
    device = engine.device
    with watch(device) as others:
        speeds = measure(engine, metadata, work)
        bandwidth = read_bandwidth(device) if len(engine.parts) == 1 else None
    report = Report(work, speeds, bytes_per_step(engine, work), bandwidth, engine.split)
    hardware = " with ".join(part.device.name for part in reversed(engine.parts))
    machine = replace(Machine.of(device), hardware=hardware)
    variants = {JOB_NAME: choose(device).but({"kv": work.limits().kv}).described()}
    return Record("bench", "whole model", machine, variants, subject, report, others)
