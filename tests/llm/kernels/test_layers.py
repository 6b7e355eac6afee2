"""What families add to the plain decoder: blends, caps, sinks, shared keys and recurrent state."""

from dataclasses import replace

import numpy as np
import pytest

from fucina.evidence.harness import compare
from fucina.llm.compiler.graph import DeltaHeads, Heads
from fucina.llm.formats import F16, F32, Q8_0
from fucina.llm.kernels import operations as ops
from fucina.llm.kernels import reference
from tests.llm.kernels.rig import Sequences
from tests.llm.kernels.test_attention import check_attention


@pytest.mark.parametrize("count", [1, 19])
@pytest.mark.parametrize(
    ("width", "run", "gate_width", "added"),
    [(1150, 1150, 0, True), (384, 128, 384, False), (44, 0, 1, True), (40, 0, 150, False)],
    ids=["post-norm", "gated-heads", "one-gate", "window-of-gates"],
)
def test_blend(rig, width, run, gate_width, added, count):
    x, out = 3 * rig.normal(count, width), rig.output(count, width)
    blend, expected = ops.Blend(rig.count(count), rig.rows(x), out, scale=0.7), x
    if run:
        norm, normalise = rig.norm("rms", run)
        blend = replace(blend, norm=norm, factor=rig.upload(np.float32([-1.5])))
        expected = normalise(x.reshape(-1, run)).reshape(x.shape)
    if gate_width:
        gate, first = rig.normal(count, gate_width), max(gate_width - width, 0) // 2
        blend = replace(blend, gate=rig.rows(gate), gate_first=first)
        expected = expected * gate[:, first : first + width].astype(np.float64)
    if added:
        residual = rig.normal(count, width)
        blend, expected = replace(blend, residual=rig.rows(residual)), expected + residual
    rig.execute(blend)
    rig.expect_rows(out, expected * 0.7 * (-1.5 if run else 1))


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda", "webgpu"], indirect=True)
@pytest.mark.parametrize("dtype", [np.float16, np.uint8], ids=["f16", "q8_0"])
def test_the_pool_hides_neither_a_nan_nor_a_value_past_its_range(rig, dtype):
    heads, step, plain = Heads(1, 1, 32), Sequences(rig, [(40, 1)]), rig.affine(F16, 32, 32)[0]
    inputs = step.batch, rig.rows(rig.normal(1, 32)), rig.norm("rms", 32)[0]
    for fault in (np.nan, 1e7, -np.inf):
        bias = np.where(np.arange(32) == 5, fault, 0).astype(np.float32)
        faulty = replace(plain, bias=rig.upload(bias))
        layer = step.upload_pool(np.nan_to_num(step.empty_pool(heads), nan=1), heads, dtype)

        rig.execute(ops.ProjectQkv(*inputs, plain, plain, faulty, None, layer, rig.output(1, 32)))

        with np.errstate(invalid="ignore"):
            ((key, value),) = step.read_pool(layer)[step.slots(step.sequences, step.positions)]
        assert np.isfinite(key).all()
        assert not np.isfinite(value.ravel()[5]), fault


def test_partial_and_scaled_turns(rig):
    frequencies, step = rig.rng.random(9), Sequences(rig, [(0, 2), (70, 2)])
    out = rig.output(4, 24)
    rig.execute(ops.Turns(step.batch, rig.upload(frequencies), out, magnitude=1.25))
    rig.expect_rows(out, reference.turns(step.positions, frequencies, 1.25, size=24))


@pytest.mark.parametrize("count", [1, 19])
def test_product_with_a_soft_cap(rig, count):
    affine, apply = rig.affine(F16, 83, 64)
    x, out = rig.normal(count, 64), rig.output(count, 83)
    rig.execute(ops.Product(rig.count(count), rig.rows(x), affine, out, scale=8.0, cap=12.0))
    rig.expect_rows(out, reference.soft_cap(8 * apply(x), 12))


@pytest.mark.parametrize("count", [1, 19])
def test_sigmoid_of_a_single_row(rig, count):
    affine, apply = rig.affine(F32, 1, 64)
    x, out = 2 * rig.normal(count, 64), rig.output(count, 1)
    rig.execute(ops.Product(rig.count(count), rig.rows(x), affine, out, activation="sigmoid"))
    rig.expect_rows(out, reference.activate(apply(x), "sigmoid"))


def test_a_sigmoid_hides_no_nan(rig):
    affine = replace(rig.affine(F32, 1, 64)[0], bias=rig.upload(np.float32([np.nan])))
    x, out = rig.rows(rig.normal(1, 64)), rig.upload(np.zeros((rig.capacity(1), 1), np.float32))
    rig.execute(ops.Product(rig.count(1), x, affine, out, activation="sigmoid"))
    assert np.isnan(rig.device.read(out)[0, 0])


@pytest.mark.parametrize("chunks", [[(70, 1)], [(29, 37), (0, 1)]], ids=["one", "mixed"])
@pytest.mark.parametrize("stored", [True, False], ids=["normed-values", "queries-alone"])
def test_projection_of_large_heads(rig, stored, chunks):
    heads, step = Heads(2, 1, 512), Sequences(rig, chunks)
    norm, normalise = rig.norm("rms", 64)
    parts = [rig.affine(F16, count * heads.size, 64) for count in (2, 1, 1)]
    x = rig.normal(step.count, 64)
    q, k, v = (apply(normalise(x)).reshape(step.count, -1, heads.size) for _, apply in parts)
    (query_norm, for_query), (key_norm, for_key) = (rig.norm("rms", heads.size) for _ in "qk")
    turns = reference.turns(step.positions, rig.rng.random(heads.size // 2))
    kv = step.upload_pool(step.empty_pool(heads), heads, np.float16)
    queries = rig.output(step.count, heads.query * heads.size)
    affines = [affine for affine, _ in parts] if stored else [parts[0][0], None, None]
    rest = rig.rows(turns.astype(np.float32)), kv, queries, (query_norm, key_norm), stored

    rig.execute(ops.ProjectQkv(step.batch, rig.rows(x), norm, *affines, *rest))

    rig.expect_rows(queries, reference.rotate(for_query(q), turns).reshape(step.count, -1))
    pool, slots = step.read_pool(kv), step.slots(step.sequences, step.positions)
    if stored:
        k = reference.rotate(for_key(k), turns)
        v = reference.normalise(v, "rms", key_norm.epsilon, np.ones(1), None)
        compare("pool", pool[slots], np.stack([k, v], axis=1), rig.tolerance(kv.pool))
        pool[slots] = np.nan
    assert np.isnan(pool).all()


@pytest.mark.parametrize("chunks", [[(0, 1)], [(400, 1)], [(120, 70), (0, 3)]], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_type", "window", "sunk"),
    [
        (Heads(8, 1, 64), np.float16, 128, True),
        (Heads(4, 2, 16), np.float32, 0, True),
        (Heads(2, 1, 512), np.float16, 0, False),
    ],
    ids=["sinks", "f32-sinks", "large-heads"],
)
def test_attention_with_sinks_or_large_heads(rig, heads, kv_type, window, sunk, chunks):
    # From one that takes nothing to one that takes all, past the range of exp.
    sinks = np.resize(np.float32([4, -100, 6.5, 100]), heads.query) if sunk else None
    check_attention(rig, heads, kv_type, window, chunks, sinks=sinks)


def plain_experts(rig, weight_format, x, activation):
    """Return a mixture of 3 of 7 experts, its normalised input, and the values of its matrices."""
    width = x.shape[1]
    norm, normalise = rig.norm("rms", width)
    router, router_values = rig.weights(F32, 7, width)
    shapes = (96, width), (96, width), (width, 96)
    packed, values = zip(*(rig.weights(weight_format, *shape, 7) for shape in shapes), strict=True)
    mix = ops.MixExperts(rig.count(len(x)), rig.rows(x), norm, router, *packed, 3, activation, 2.0)
    return mix, normalise(x), router_values, values


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("weight_format", [F32, Q8_0], ids=str)
def test_clamped_experts_with_biases(rig, weight_format, count):
    x = rig.normal(count, 64)
    mix, h, router, networks = plain_experts(rig, weight_format, x, "clamped_swiglu")
    biases = [rig.normal(7), *(6 * rig.normal(7, rows) for rows in (96, 96, 64))]
    uploaded = ops.ExpertBiases(*(rig.upload(bias.ravel()) for bias in biases))
    rig.execute(replace(mix, biases=uploaded))
    mixed = reference.mix_experts(
        h, router, networks, 3, mix.activation, biases[1:], all_scores=h @ router.T + biases[0]
    )
    rig.expect_rows(mix.x, x + 2 * mixed)


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("weight_format", [F32, Q8_0], ids=str)
def test_scaled_experts_whose_router_has_its_own_norm(rig, weight_format, count):
    x, scales, out = rig.normal(count, 64), rig.normal(7), rig.output(count, 64)
    mix, h, router, networks = plain_experts(rig, weight_format, x, "gelu_tanh")
    norm, normalise = rig.norm("rms", 64)
    mix = replace(mix, router_norm=norm, router_scale=0.4, expert_scales=rig.upload(scales))
    rig.execute(replace(mix, out=out))
    scores = 0.4 * normalise(x) @ router.T
    mixed = reference.mix_experts(h, router, networks, 3, mix.activation, None, scales, scores)
    rig.expect_rows(out, 2 * mixed)


@pytest.mark.parametrize(
    "heads", [DeltaHeads(2, 6, 16, 48, 4), DeltaHeads(1, 2, 128, 128, 4)], ids=["small", "real"]
)
def test_delta_rule_carries_each_sequence_from_step_to_step(rig, heads):
    # Each step's chunks, as (first position, length). The last starts a used row afresh.
    steps = [[(0, 1), (0, 37), (0, 2)], [(1, 1), (37, 1), (2, 9)], [(2, 1)], [(3, 2), (0, 5)]]
    x = rig.normal(3, 40, heads.channels)
    rises, strengths = 2 * rig.normal(2, 3, 40, heads.values)
    rises[:, 5] = 100  # Past the range of exp.
    filters, biases = rig.normal(heads.taps, heads.channels), rig.normal(heads.values)
    rates = -np.exp(rig.normal(heads.values) - 2)
    expected = np.array(
        [
            reference.delta_rule(
                heads, reference.convolve(x[s], filters), rises[s] + biases, rates, strengths[s]
            )
            for s in range(3)
        ]
    )
    weights = [rig.upload(part) for part in (filters, biases, rates)]
    states = rig.allocate((4, 32 + heads.state_length + 16), np.float32)
    before = rig.device.read(states).view(np.uint32)
    for chunks in steps:
        step = Sequences(rig, chunks)
        tokens, out = (step.sequences, step.positions), rig.output(step.count, expected.shape[-1])
        inputs = [rig.rows(part[tokens]) for part in (x, rises, strengths)]
        rig.execute(ops.DeltaRule(step.batch, heads, *inputs, *weights, states, 32, out))
        rig.expect_rows(out, expected[tokens])
    changed = rig.device.read(states).view(np.uint32) != before
    changed[:3, 32:-16] = False
    assert not changed.any()
