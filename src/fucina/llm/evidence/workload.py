"""A language model as a workload: rounds of a prompt and its reply, through the real scheduler."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice

from fucina.device import Buffer, Device, Launch, Program
from fucina.device.buffer import Array
from fucina.evidence import gates
from fucina.evidence.harness import CheckError, Harness
from fucina.evidence.variants import Choices, Risk
from fucina.evidence.workload import Case, Cost, Run, Subject, Workload
from fucina.llm.artifact import open_artifact
from fucina.llm.bench.random_weights import choose_formats, random_weights
from fucina.llm.bench.shapes import find_shape
from fucina.llm.bench.subjects import model_subject, shape_subject
from fucina.llm.compiler.graph import Experts, Graph
from fucina.llm.compiler.passes import fuse
from fucina.llm.evidence import agreement
from fucina.llm.evidence.cases import JOB, operation_case
from fucina.llm.evidence.costs import Load, mean_cost
from fucina.llm.evidence.patterns import describe
from fucina.llm.families import build_graph
from fucina.llm.formats import Format
from fucina.llm.gguf import GgufFile
from fucina.llm.kernels import Backend, backend_for
from fucina.llm.kernels.operations import Operation
from fucina.llm.runtime.deployment import deploy
from fucina.llm.runtime.engine import Chunk, Engine, Submitted
from fucina.llm.runtime.memory import Limits, plan_memory
from fucina.llm.runtime.model import Model
from fucina.llm.runtime.placement import Placement
from fucina.llm.runtime.requests import Options, Requests
from fucina.llm.runtime.runtime import Runtime

FLOAT_KL, QUANTISED_KL = 1e-3, 1e-2
"""The mean KL within which two ways to compute a model agree.

Products with quantised weights round their inputs to eight bits, so there the least change in a
sum moves later values by whole steps.
"""


@dataclass(frozen=True)
class Round:
    """Each of `batch` sequences has `depth` cached tokens, reads `prompt`, and decodes `decode`."""

    prompt: int = 128
    decode: int = 16
    depth: int = 0
    batch: int = 1

    def __str__(self) -> str:
        text = f"a prompt of {self.prompt:,} tokens and {self.decode:,} steps of decoding"
        text += f", after {self.depth:,} cached tokens" * (self.depth > 0)
        return text + f", for {self.batch} sequences" * (self.batch > 1)


def open_model(source: str, quant: str | None, device: Device, work: Round) -> "ModelWorkload":
    artifact = open_artifact(source, quant)
    graph = build_graph(artifact.metadata, artifact.tensors, str(artifact.path))
    formats = {name: tensor.format for name, tensor in artifact.tensors.items()}
    return ModelWorkload(
        device, work, graph, formats, partial(model_subject, source, artifact), artifact
    )


def open_shape(name: str, quant: str | None, device: Device, work: Round) -> "ModelWorkload":
    shape, quant = find_shape(name), (quant or "Q8_0").upper()
    graph = shape.graph()
    formats = choose_formats(graph, quant, shape)
    return ModelWorkload(device, work, graph, formats, partial(shape_subject, shape, quant), None)


class ModelWorkload(Workload):
    """Its runs share one copy of the weights. With no artifact, those are random."""

    job = JOB

    def __init__(
        self,
        device: Device,
        work: Round,
        graph: Graph,
        formats: Mapping[str, Format],
        subject: Callable[[], Subject],
        artifact: GgufFile | None,
    ) -> None:
        self.device, self.round = device, str(work)
        self._work, self._graph, self._formats = work, graph, formats
        self._describe, self._artifact = subject, artifact
        self._weights: Buffer | None = None
        quantised = any(each.quantised for each in formats.values())
        self._kl_limit = QUANTISED_KL if quantised else FLOAT_KL

    @cached_property
    def subject(self) -> Subject:  # type: ignore[override]
        return self._describe()

    def start(self, choices: Choices) -> Run:
        work, backend = self._work, backend_for(self.device, choices=choices)
        context = work.depth + work.prompt + work.decode + 1
        # The pool keeps each sequence's first tokens, beside the sequence itself.
        limits = Limits(context, choices["kv"], max(4 * work.batch, 8), contexts=2 * work.batch)
        backend.lowered = []
        engine = _Logged(self._graph, self._formats, backend, self._load, limits)
        return _Replies(engine, self._artifact, work)

    def judge(self, a: Choices, b: Choices, risk: Risk, seconds: float) -> list[gates.Gate]:
        first, second = self._logits(a), self._logits(b)
        if risk is Risk.SAME_BITS:
            return [gates.same_bits("a text's logits", {"logits": first}, {"logits": second})]
        kl, limit = float(agreement.divergences(first, second).mean()), self._kl_limit
        unit = f"nats of mean KL over {len(second)} positions"
        routed = any(isinstance(node, Experts) for node in self._graph.nodes)
        if kl > limit and routed and self._artifact:  # A and B may have settled a tie differently.
            kl, _ = agreement.against_float64(self._artifact, self._text, second, limit)
            unit += ", from float64"
        return [gates.at_most("a text's logits", kl, limit, unit)]

    def cases(self) -> Iterator[Case]:
        backend = backend_for(self.device, choices=Choices(JOB.stages(self.device.backend)))
        for pattern in {describe(op): op for op in self._operations(backend)}.values():
            yield operation_case(pattern)
        if self._artifact is not None:
            yield Case("logits, against float64", self._check_logits, scope="whole model")

    def _operations(self, backend: Backend) -> list[Operation]:
        """Planning lowers every kind of stage, and needs no weights."""
        stages, backend.lowered = fuse(self._graph), []
        limits = Limits(len(self._text), sequences=2)
        plan_memory(stages, Placement(stages, self._formats, backend), limits, self._graph.context)
        return [op for op, _ in backend.lowered]

    def _check_logits(self, harness: Harness) -> str:
        assert self._artifact is not None
        logits = self._logits(harness.choices, harness.launched)
        kl, ties = agreement.against_float64(self._artifact, self._text, logits, self._kl_limit)
        found = f"mean KL {kl:.2g} over {len(logits)} positions; the limit is {self._kl_limit:g}"
        found += f"; tied experts that went the other way: {ties}" * (ties > 0)
        if not kl <= self._kl_limit:
            raise CheckError(found)
        return found

    def _logits(self, choices: Choices, launched: set[str] | None = None) -> Array:
        backend = backend_for(self.device, choices=choices)
        limits = Limits(len(self._text), choices["kv"], sequences=2)
        engine = _Logged(self._graph, self._formats, backend, self._load, limits)
        logits = agreement.scored_logits(engine, self._text)
        if launched is not None:
            launched |= {x.kernel.name for program in engine.loads for x in program.launches}
        return logits

    @cached_property
    def _text(self) -> list[int]:
        vocabulary, count = self._graph.vocabulary, min(agreement.TOKENS, self._graph.context)
        requests = Requests(self._artifact.metadata if self._artifact else {}, count, vocabulary)
        if not requests.has_tokenizer:
            return random.Random(0).choices(range(vocabulary), k=count)
        ids = requests.tokenizer.encode(agreement.TEXT, add_special_tokens=True)
        return list(islice(cycle(token % vocabulary for token in ids), count))

    def _load(self, placement: Placement) -> Buffer:
        if self._weights is None:
            file = self._artifact
            self._weights = deploy(file, placement) if file else random_weights(placement)
        return self._weights


class _Logged(Engine):
    """Notes what each recorded step is given."""

    @cached_property
    def loads(self) -> dict[Program, list[Load]]:
        return {}

    def submit(self, chunks: Sequence[Chunk]) -> Submitted:
        spans = [(chunk.sequence.length, len(chunk.tokens)) for chunk in chunks]
        submitted = super().submit(chunks)
        load = Load(spans, sum(len(chunk.draws) for chunk in chunks))
        self.loads.setdefault(self.last_program, []).append(load)
        return submitted


class _Replies(Run):
    def __init__(self, engine: _Logged, artifact: GgufFile | None, work: Round) -> None:
        self._engine, self._work = engine, work
        self._model = Model(Runtime(engine, artifact.metadata if artifact else {}))
        self._random = random.Random(0)
        self._starts = [self._tokens(work.depth) for _ in range(work.batch)]
        self._origins: dict[int, tuple[Operation, Sequence[Load]]] = {}

    def prepare(self) -> None:
        """Prompts are new each time, or the runtime would not read them again."""
        self._prompts = [start + self._tokens(self._work.prompt) for start in self._starts]
        self._engine.loads.clear()
        self._origins.clear()

    def advance(self) -> None:
        options = Options(temperature=0.8, top_k=40, top_p=0.95, ignore_eos=True, seed=0)
        self._model.generate_batch(self._prompts, **options | {"max_tokens": self._work.decode + 1})

    def cost(self, launch: Launch) -> Cost:
        if not self._origins:  # A launch of an edited kernel is a copy, with the same buffers.
            lowered = self._engine.placement.backend.lowered or ()
            operations = {id(each.buffers): op for op, launches in lowered for each in launches}
            for program, loads in self._engine.loads.items():
                for each in program.launches:
                    self._origins[id(each.buffers)] = operations[id(each.buffers)], loads
        return mean_cost(launch, *self._origins[id(launch.buffers)])

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._engine.vocabulary), k=count)
