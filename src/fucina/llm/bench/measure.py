"""Times prompts and decoding on an engine, with sampling on, as a user would run them."""

import random
import statistics
from collections import defaultdict
from dataclasses import dataclass

from fucina.device.buffer import ceil_div
from fucina.errors import InputError
from fucina.llm.compiler.graph import Matrix
from fucina.llm.compiler.stages import AttendStage, ExpertsStage, LookupStage, QkvStage
from fucina.llm.gguf import Metadata
from fucina.llm.kernels.operations import PAGE, head_page_length
from fucina.llm.runtime.engine import Engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.model import Model
from fucina.llm.runtime.placement import weights_of
from fucina.llm.runtime.requests import Options
from fucina.llm.runtime.runtime import Runtime
from fucina.llm.runtime.split import Offload

_SIZES = ("ROWS", "ROWS0", "COLUMNS")  # The constants that tell one product from another.
_OPTIONS = Options(temperature=0.8, top_k=40, top_p=0.95, ignore_eos=True)


@dataclass(frozen=True)
class Workload:
    """A prompt alone; then `decode` tokens for each of `batch` sequences of `depth` tokens."""

    prompt: int
    decode: int
    depth: int
    batch: int
    repeats: int
    kv: str = "f16"
    deterministic: bool = False
    offload: Offload | None = None

    def limits(self) -> Limits:
        decoded = max(self.depth, 1) + self.decode + 1
        context = max(self.prompt + 1, decoded)
        contexts = ceil_div(self.batch * ceil_div(decoded, PAGE), ceil_div(context, PAGE))
        slots = 2 * self.batch  # A reply with recurrent state keeps a second one for its copies.
        return Limits(context, self.kv, sequences=slots, contexts=contexts, offload=self.offload)


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    calls: int
    seconds: float


@dataclass(frozen=True)
class Speed:
    """The median of the repeats, after one run that is not counted."""

    tokens_per_second: float
    repeats: list[float]
    kernels: list[KernelTime]
    """Of the last step, with each launch timed alone."""


def measure(engine: Engine, metadata: Metadata, work: Workload) -> dict[str, Speed]:
    model, rng = Model(Runtime(engine, metadata)), random.Random(0)

    def tokens(count: int) -> list[int]:
        return [rng.randrange(engine.vocabulary) for _ in range(max(count, 1))]

    def prompt() -> float:
        reply = model.generate(tokens(work.prompt), **_OPTIONS | {"max_tokens": 1})
        return work.prompt / reply.prompt_seconds

    def decode() -> float:
        prompts = [tokens(work.depth) for _ in range(work.batch)]
        # The last reply's first token comes after all prompts, so its later ones time the decoding.
        last = model.generate_batch(prompts, **_OPTIONS | {"max_tokens": work.decode + 1})[-1]
        return work.batch * last.decode_steps / last.decode_seconds

    if work.batch > engine.max_outputs:
        raise InputError(f"This device decodes at most {engine.max_outputs} sequences in a step.")
    speeds = {}
    for name, count, run in (("prompt", work.prompt, prompt), ("decode", work.decode, decode)):
        if count:
            rates = [run() for _ in range(work.repeats + 1)][1:]
            speeds[name] = Speed(statistics.median(rates), rates, _kernel_times(engine))
    return speeds


def bytes_per_step(engine: Engine, work: Workload) -> float:
    """Return the bytes that a step of decoding must read, if routing is spread evenly."""
    depth = max(work.depth, 1) + work.decode / 2
    placed = [(part.placement, stage) for part in engine.parts for stage in part.placement.stages]
    kv_type = engine.plan.kv_type
    state_length = sum(part.plan.state_length for part in engine.parts)
    total = 2 * 4.0 * work.batch * state_length  # A state is read and written.
    for placement, stage in placed:
        if isinstance(stage, AttendStage) and isinstance(qkv := stage.inputs[0], QkvStage):
            page = 2 * qkv.heads.kv * head_page_length(qkv.heads.size, kv_type) * kv_type.itemsize
            total += work.batch * min(depth, stage.window or depth) * page / PAGE
        used = stage.experts.used if isinstance(stage, ExpertsStage) else 0
        for weight in weights_of(stage):
            if isinstance(weight, Matrix) and not isinstance(stage, LookupStage):
                unread = (1 - used / weight.experts) ** work.batch if weight.experts else 0
                total += (1 - unread) * len(placement.spans[weight])
    return total


def _kernel_times(engine: Engine) -> list[KernelTime]:
    program = engine.last_program
    times = defaultdict(list)
    for launch, seconds in zip(program.launches, program.time_launches(), strict=True):
        constants = launch.kernel.constants
        shape = "x".join(str(constants[name]) for name in _SIZES if name in constants)
        times[f"{launch.kernel.name} {shape}".strip()].append(seconds)
    totals = [KernelTime(name, len(each), sum(each)) for name, each in times.items()]
    return sorted(totals, key=lambda total: -total.seconds)
