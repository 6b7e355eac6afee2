"""The checks of `fucina check`: every kernel, weight format and variant, at awkward sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from fucina.evidence.harness import Harness
from fucina.evidence.workload import Case, Job
from fucina.llm.compiler.graph import DeltaHeads, Heads
from fucina.llm.evidence.operations import check_exact_product, check_operation
from fucina.llm.evidence.patterns import ANY, BATCH, affine, blank, describe, kv, norm, weights
from fucina.llm.evidence.rig import Chunks, Rig
from fucina.llm.formats import F16, F32, FORMATS, Q4_0, Q4_K, Q6_K, Q8_0, Format
from fucina.llm.kernels import operations as ops
from fucina.llm.kernels.variants import JOB_NAME, stages
from fucina.llm.kernels.webgpu.layout import PACKED_FORMATS
from fucina.llm.quantiser import cases as quantiser
from fucina.llm.runtime.memory import KV_TYPES

STEPS: tuple[Chunks, ...] = ([(300, 1)], [(240, 37), (0, 3), (530, 1)], [(0, 70), (31, 69)])
"""A token alone, a mix and a long step: backends have other kernels for each."""

_HEADS = Heads(4, 2, 64)
_GATED = ops.Product(ANY, ANY, affine(Q8_0, 150, 96), ANY, norm(96), affine(Q8_0, 150, 96), "silu")
_ADDED = ops.Product(ANY, ANY, affine(F16, 45, 4200, True), ANY, scale=0.22, accumulate=True)
_ATTEND = ops.Attend(BATCH, ANY, kv(_HEADS), 0.125, 0, ANY)


def cases(backend: str) -> Iterator[Case]:
    for weight_format in PACKED_FORMATS if backend == "webgpu" else FORMATS.values():
        yield Case(f"products and lookups in {weight_format}", partial(_format, weight_format))
    for pattern in _patterns():
        yield operation_case(pattern)
    if backend == "cpu":
        yield from quantiser.cases()
    by_stage: dict[str, list[ops.Operation]] = {
        "launch": [_experts(F32, F32)],
        "fusion": [_GATED, _ADDED],
        "product_tile": [_GATED],
        "attention_tile": [_ATTEND],
        "matvec_threads": [_ADDED],
        "codes": [_GATED],
    }
    for stage in stages(backend):
        for variant in stage.variants[1:]:
            for pattern in _with_kv(variant.name) if stage.name == "kv" else by_stage[stage.name]:
                yield operation_case(pattern, {stage.name: variant.name})


def operation_case(pattern: ops.Operation, variants: Mapping[str, str] | None = None) -> Case:
    def run(harness: Harness) -> None:
        for chunks in STEPS:
            with harness.part():
                check_operation(Rig.on(harness), pattern, chunks)

    return Case(describe(pattern), run, variants or {})


def _format(weight_format: Format, harness: Harness) -> None:
    matrix = weights(weight_format, 83, {1: 100, 32: 160, 256: 768}[weight_format.block_size])
    for count in (1, 47):
        with harness.part():
            check_exact_product(Rig.on(harness), matrix, count)
    check_operation(Rig.on(harness), ops.Lookup(BATCH, matrix, 1.0, None, ANY), STEPS[1])


def _patterns() -> Iterator[ops.Operation]:
    yield ops.Lookup(BATCH, weights(Q8_0, 50, 96), 12.0, weights(F32, 41, 96), ANY)
    yield ops.Turns(BATCH, blank(9), blank(1, 24), magnitude=1.25)
    yield _GATED
    yield _ADDED
    biased = affine(F32, 70, 96, biased=True)
    yield ops.Product(ANY, ANY, biased, ANY, norm(96, "layer"), activation="gelu_tanh")
    yield ops.Product(ANY, ANY, affine(F16, 1001, 64), ANY, norm(64), scale=8.0, rows=ANY, cap=12.0)
    wide = blank(1, 384)
    yield ops.Blend(ANY, wide, wide, norm(128), blank(1, 400), 7, ANY, 0.7, blank(1))
    yield _projection(Q4_K, Q6_K, kv(_HEADS))
    yield replace(_projection(F16, F16, kv(_HEADS)), head_norms=(norm(64),) * 2, normed_values=True)
    yield _ATTEND
    yield ops.Attend(BATCH, ANY, kv(Heads(8, 1, 128)), 0.09, 45, ANY, sinks=ANY)
    yield ops.DeltaRule(
        BATCH, DeltaHeads(2, 6, 16, 48, 4), ANY, ANY, ANY, ANY, ANY, ANY, ANY, 0, ANY
    )
    yield _experts(Q4_0, Q8_0)
    plain = _experts(F32, F32)
    yield replace(plain, activation="clamped_swiglu", biases=ops.ExpertBiases(ANY, ANY, ANY, ANY))
    yield replace(plain, router_norm=norm(160), router_scale=0.4, expert_scales=blank(7), out=ANY)
    yield ops.Sample(ANY, blank(1, 3001), ANY, ANY, ANY, ANY)
    yield ops.Randomise(ANY, ANY, 0, ANY)


def _with_kv(name: str) -> list[ops.Operation]:
    layer = kv(_HEADS, KV_TYPES[name])
    return [_projection(F32, F32, layer), replace(_ATTEND, kv=layer)]


def _projection(first: Format, values: Format, layer: ops.KvLayer) -> ops.ProjectQkv:
    parts = affine(first, 256, 256), affine(first, 128, 256), affine(values, 128, 256, biased=True)
    return ops.ProjectQkv(BATCH, ANY, norm(256), *parts, ANY, layer, ANY)


def _experts(first: Format, last: Format) -> ops.MixExperts:
    matrices = weights(first, 96, 160, 7), weights(first, 96, 160, 7), weights(last, 160, 96, 7)
    return ops.MixExperts(ANY, ANY, norm(160), weights(F32, 7, 160), *matrices, 3, "silu", 4.0)


JOB = Job(JOB_NAME, stages, cases)
