from dataclasses import replace

import numpy as np
import pytest

from fucina.evidence.harness import compare
from fucina.llm.compiler.graph import Heads
from fucina.llm.evidence.operations import check_exact_product
from fucina.llm.evidence.patterns import weights
from fucina.llm.formats import BF16, F16, F32, FORMATS, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0
from fucina.llm.kernels import reference
from fucina.llm.kernels.backend import PACK_ROWS
from fucina.llm.kernels.operations import NOT_FINITE, Lookup, Product, ProjectQkv, Randomise, Turns
from tests.llm.kernels.rig import Sequences, random_blocks

every_format = pytest.mark.parametrize("weight_format", FORMATS.values(), ids=str)


def awkward_columns(weight_format):
    return {1: 100, 32: 160, 256: 768}[weight_format.block_size]


@every_format
def test_packing_keeps_the_size_and_works_in_pieces(rig, weight_format):
    rig.require(weight_format)
    blocks = random_blocks(rig.rng, weight_format, 2 * PACK_ROWS + 16, 1024)
    whole = rig.backend.pack(weight_format, blocks)
    pieces = [rig.backend.pack(weight_format, part) for part in np.split(blocks, [PACK_ROWS])]
    assert np.array_equal(whole, np.concatenate(pieces))
    assert whole.nbytes == rig.backend.packed_bytes(weight_format, len(blocks), 1024)
    assert rig.backend.packed_bytes(weight_format, 1024, 1024) <= 1.05 * 1024 * blocks.shape[1]


@every_format
def test_lookup_returns_the_stored_values(rig, weight_format):
    columns = awkward_columns(weight_format)
    table, values = rig.weights(weight_format, 37, columns)
    tokens = rig.rng.permutation(37).astype(np.int32)
    out = rig.output(37, columns)
    rig.execute(Lookup(Sequences(rig, [(0, 37)], tokens).batch, table, 1.0, None, out))
    rig.expect_rows(out, values[tokens])
    assert np.array_equal(rig.device.read(out[:37]), values[tokens])


def test_lookup_scales_and_adds_positions(rig):
    (table, values), (places, place_values) = rig.weights(Q8_0, 50, 96), rig.weights(F32, 41, 96)
    tokens = np.array([49, NOT_FINITE, 7], np.int32)
    step = Sequences(rig, [(39, 2), (0, 1)], tokens)
    out = rig.output(3, 96)
    rig.execute(Lookup(step.batch, table, 12.0, places, out))
    rig.expect_rows(out, 12 * values[[49, 0, 7]] + place_values[step.positions])


def test_turns_stay_accurate_far_into_the_context(rig):
    frequencies = 500000.0 ** (-np.arange(0, 24, 2) / 24)
    step = Sequences(rig, [(0, 2), (131070, 2)])
    out = rig.output(4, 24)
    rig.execute(Turns(step.batch, rig.upload(frequencies), out))
    rig.expect_rows(out, reference.turns(step.positions, frequencies))


@every_format
@pytest.mark.parametrize("count", [1, 3, 41])
def test_product(rig, weight_format, count):
    columns = awkward_columns(weight_format)
    affine, apply = rig.affine(weight_format, 83, columns)
    x, out = rig.normal(count, columns), rig.output(count, 83)
    rig.execute(Product(rig.count(count), rig.rows(x), affine, out))
    rig.expect_rows(out, apply(x))


@every_format
@pytest.mark.parametrize("count", [1, 47])
@pytest.mark.parametrize("device", ["cpu", "avx2", "portable", "simulated", "cuda"], indirect=True)
def test_product_of_inputs_that_quantise_exactly(rig, weight_format, count):
    check_exact_product(rig, weights(weight_format, 83, awkward_columns(weight_format)), count)


@pytest.mark.parametrize("count", [1, 19])
@pytest.mark.parametrize(
    ("gate_format", "up_format", "columns"), [(F32, F32, 72), (Q4_K, Q6_K, 256), (F16, Q5_0, 96)]
)
def test_gated_product_of_an_rms_norm(rig, gate_format, up_format, columns, count):
    norm, normalise = rig.norm("rms", columns)
    gate, apply_gate = rig.affine(gate_format, 150, columns, biased=gate_format is F32)
    up, apply_up = rig.affine(up_format, 150, columns, biased=up_format is F32)
    x, out = 3 * rig.normal(count, columns), rig.output(count, 150)
    rig.execute(Product(rig.count(count), rig.rows(x), up, out, norm, gate, "silu"))
    h = normalise(x)
    rig.expect_rows(out, reference.activate(apply_gate(h), "silu") * apply_up(h))


@pytest.mark.parametrize("count", [1, 19])
@pytest.mark.parametrize("weight_format", [F32, Q4_0], ids=str)
def test_activated_product_of_a_layer_norm(rig, weight_format, count):
    norm, normalise = rig.norm("layer", 96)
    affine, apply = rig.affine(weight_format, 70, 96, biased=True)
    x, out = 5 + rig.normal(count, 96), rig.output(count, 70)
    rig.execute(Product(rig.count(count), rig.rows(x), affine, out, norm, activation="gelu_tanh"))
    rig.expect_rows(out, reference.activate(apply(normalise(x)), "gelu_tanh"))


@pytest.mark.parametrize("count", [1, 150])
@pytest.mark.parametrize("weight_format", [BF16, Q8_0], ids=str)
def test_product_accumulates(rig, weight_format, count):
    affine, apply = rig.affine(weight_format, 45, 2080, biased=True)
    x, residual = rig.normal(count, 2080), rig.normal(count, 45) / 4
    out = rig.rows(residual)
    rig.execute(Product(rig.count(count), rig.rows(x), affine, out, scale=0.22, accumulate=True))
    rig.expect_rows(out, residual + 0.22 * apply(x))


@pytest.mark.parametrize("rows", [[], [16], [18, 0, 5]], ids=len)
def test_product_of_chosen_rows(rig, rows):
    norm, normalise = rig.norm("rms", 64)
    affine, apply = rig.affine(Q8_0, 1001, 64)
    x, out = rig.normal(19, 64), rig.output(len(rows), 1001)
    chosen = rig.rows(np.array(rows, np.int32))
    rig.execute(Product(rig.count(len(rows)), rig.rows(x), affine, out, norm, rows=chosen))
    rig.expect_rows(out, apply(normalise(x[rows])))


@pytest.mark.parametrize("count", [1, 19])
@pytest.mark.parametrize("weight_format", [F16, Q4_0], ids=str)
def test_product_of_inputs_past_float16_and_of_zeros(rig, weight_format, count):
    columns = awkward_columns(weight_format)
    affine, apply = rig.affine(weight_format, 83, columns)
    x, out = 1e6 * rig.normal(count, columns), rig.output(count, 83)
    x[:, 32:64] = 0
    rig.execute(Product(rig.count(count), rig.rows(x), affine, out))
    rig.expect_rows(out, apply(x))


@pytest.mark.parametrize("count", [1, 19])
def test_product_does_not_hide_a_nan(rig, count):
    affine, _ = rig.affine(Q4_0, 83, 160)
    x, out = rig.normal(count, 160), rig.rows(np.zeros((count, 83), np.float32))
    x[0, 77] = np.nan
    rig.execute(Product(rig.count(count), rig.rows(x), affine, out))
    finite = np.isfinite(rig.device.read(out[:count]))
    assert not finite[0].any()
    assert finite[1:].all()


@pytest.mark.parametrize("chunks", [[(70, 1)], [(29, 37), (0, 1), (64, 2)]], ids=["one", "mixed"])
@pytest.mark.parametrize(
    ("formats", "heads", "kind", "kv_type", "head_norms"),
    [
        ((Q4_K, Q4_K, Q6_K), Heads(4, 2, 64), "rms", np.float16, False),
        ((F32, F32, F32), Heads(3, 1, 24), "rms", np.float32, False),
        ((Q8_0, F16, Q4_0), Heads(2, 2, 16), "layer", np.float16, False),
        ((Q4_K, Q4_K, Q6_K), Heads(4, 1, 128), "rms", np.float16, True),
        ((F32, F32, F32), Heads(3, 1, 48), "rms", np.float32, True),
        ((F16, F16, F16), Heads(4, 2, 96), "rms", np.uint8, False),
    ],
    ids=["k-formats", "f32", "no-rotary", "head-norms", "f32-head-norms", "q8_0"],
)
def test_qkv_projection(rig, formats, heads, kind, kv_type, head_norms, chunks):
    step = Sequences(rig, chunks)
    norm, normalise = rig.norm(kind, 256)
    parts = [
        rig.affine(weight_format, count * heads.size, 256, biased=formats[0] is not Q4_K)
        for weight_format, count in zip(formats, (heads.query, heads.kv, heads.kv), strict=True)
    ]
    x = rig.normal(step.count, 256)
    q, k, v = (apply(normalise(x)).reshape(step.count, -1, heads.size) for _, apply in parts)
    turns, norms = None, None
    if head_norms:
        (query_norm, for_query), (key_norm, for_key) = (rig.norm("rms", heads.size) for _ in "qk")
        norms, q, k = (query_norm, key_norm), for_query(q), for_key(k)
    if kind == "rms":
        values = reference.turns(step.positions, rig.rng.random(heads.size // 2))
        turns = rig.rows(values.astype(np.float32))
        q, k = reference.rotate(q, values), reference.rotate(k, values)
    kv = step.upload_pool(step.empty_pool(heads), heads, kv_type)
    queries = rig.output(step.count, heads.query * heads.size)

    affines = [affine for affine, _ in parts]
    rig.execute(ProjectQkv(step.batch, rig.rows(x), norm, *affines, turns, kv, queries, norms))

    rig.expect_rows(queries, q.reshape(step.count, -1))
    pool, slots = step.read_pool(kv), step.slots(step.sequences, step.positions)
    tolerance = rig.tolerance(kv.pool)
    if kv.quantised:  # A code is off by up to half a step, and its block has 127 steps.
        tolerance = replace(tolerance, of_peak=tolerance.of_peak + 1 / 254)
    compare("pool", pool[slots], np.stack([k, v], axis=1), tolerance)
    pool[slots] = np.nan
    assert np.isnan(pool).all()


def test_randomise_scrambles_the_free_bits_alone(rig):
    pattern, free = rig.rng.integers(0, 2**32, (2, 36), np.uint32)
    results = []
    for seed in (1, 2):
        out = rig.allocate((36 * 200 + 4,), np.uint32)
        rig.execute(Randomise(rig.upload(pattern), rig.upload(free), seed, out))
        results.append(rig.device.read(out))
    flipped = results[0] ^ np.resize(pattern, len(results[0]))
    allowed = np.resize(free, len(flipped))
    assert not (flipped & ~allowed).any()
    assert np.bitwise_count(flipped).sum() / np.bitwise_count(allowed).sum() == pytest.approx(
        0.5, abs=0.01
    )
    assert (results[0] != results[1]).mean() > 0.99
