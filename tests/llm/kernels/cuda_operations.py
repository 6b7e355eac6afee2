"""Operations that between them need each CUDA kernel. Their values do not matter."""

from dataclasses import replace

import numpy as np

from fucina.llm.compiler.graph import DeltaHeads, Heads
from fucina.llm.formats import (
    BF16,
    F16,
    FORMATS,
    IQ2_XXS,
    IQ4_XS,
    MXFP4,
    Q2_K,
    Q3_K,
    Q4_1,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_0,
)
from fucina.llm.kernels import operations as ops
from tests.llm.kernels.rig import Sequences


def operations(rig):
    """Yield those of a plain decoder."""
    heads, (norm, _), (head_norm, _) = Heads(4, 2, 64), rig.norm("rms", 256), rig.norm("rms", 64)
    one, many = Sequences(rig, [(0, 1)]), Sequences(rig, [(0, 100)])
    x, out, turns = (rig.output(100, width) for width in (256, 256, 64))

    def pool(dtype):
        return many.upload_pool(many.empty_pool(heads), heads, np.dtype(dtype))

    parts = (Q4_K, 256), (Q4_K, 128), (Q6_K, 128)
    affines = [rig.affine(weight_format, rows, 256)[0] for weight_format, rows in parts]
    networks = [rig.weights(part, 256, 256, 4)[0] for part in (BF16, Q5_K, Q8_0)]
    yield ops.Lookup(many.batch, affines[0].weights, 1.0, rig.weights(Q4_1, 9, 256)[0], x)
    yield ops.Turns(many.batch, rig.allocate((32,), "f8"), turns)
    yield ops.ProjectQkv(one.batch, x[:1], norm, *affines, turns[:1], pool("f2"), out[:1])
    alike = *affines[:2], affines[1]  # One format compiles in half the time.
    yield ops.ProjectQkv(many.batch, x, norm, *alike, turns, pool("u1"), out, (head_norm,) * 2)
    yield ops.Attend(one.batch, x[:1], pool("u1"), 0.1, 0, out[:1])
    yield ops.Attend(many.batch, x, pool("f2"), 0.1, 0, out)
    yield ops.Attend(many.batch, x, pool("f4"), 0.1, 0, out)
    router = rig.weights(F16, 4, 256)[0]
    yield ops.MixExperts(rig.count(8), x[:8], norm, router, *networks, 2, "silu", 1.0)
    tables = ((1,), ops.SAMPLING), ((1,), ops.ADJUSTMENT), ((1, 8), "u4"), ((1,), "i4")
    yield ops.Sample(rig.count(1), x[:1], *(rig.allocate(*table) for table in tables))
    yield ops.Randomise(*(rig.allocate((4,), "u4") for _ in "pf"), 0, rig.allocate((8,), "u4"))


def rarer_operations(rig):
    """Yield those of the other formats, and of the families that are more than a plain decoder."""
    (norm, _), one, x, out = (
        rig.norm("rms", 256),
        Sequences(rig, [(0, 1)]),
        *(rig.output(1, 256) for _ in "xo"),
    )

    def floats(*shape):
        return rig.allocate(shape, "f4")

    up, gate = (rig.affine(weight_format, 256, 256)[0] for weight_format in (Q2_K, Q3_K))
    yield ops.Product(one.batch.count, x, up, out, None, gate, "sigmoid", cap=30.0)
    networks = [rig.weights(part, 256, 256, 4)[0] for part in (IQ2_XXS, IQ4_XS, MXFP4)]
    biases = ops.ExpertBiases(floats(4), *(floats(4 * 256) for _ in networks))
    mix = one.batch.count, x, norm, rig.weights(F16, 4, 256)[0], *networks, 2, "clamped_swiglu", 1.0
    yield replace(ops.MixExperts(*mix), biases=biases, expert_scales=floats(4))
    yield ops.Blend(one.batch.count, x, out, norm, x, 0, x, 1.0, floats(1))
    heads = Heads(2, 1, 512)
    pool = one.upload_pool(one.empty_pool(heads), heads, np.float16)
    yield ops.Attend(one.batch, floats(1, 1024), pool, 0.1, 0, floats(1, 1024), floats(2))
    inputs = x, floats(1, 2), floats(1, 2), floats(4, 256), floats(2), floats(2), floats(1, 9216)
    yield ops.DeltaRule(one.batch, DeltaHeads(1, 2, 64, 64, 4), *inputs, 0, floats(1, 128))


def products_of_every_format(rig):
    for weight_format in FORMATS.values():
        affine, _ = rig.affine(weight_format, 16, 512)
        yield ops.Lookup(
            Sequences(rig, [(0, 1)]).batch, affine.weights, 1.0, None, rig.output(1, 512)
        )
        for count in 1, 8, 128:
            yield ops.Product(
                rig.count(count), rig.output(count, 512), affine, rig.output(count, 16)
            )
