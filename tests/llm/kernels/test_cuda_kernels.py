"""Paths of the CUDA kernels that the cases for all backends are too small to reach."""

import numpy as np
import pytest

from fucina.errors import UnsupportedError
from fucina.evidence.harness import compare
from fucina.llm.compiler.graph import Heads
from fucina.llm.formats import (
    F16,
    F32,
    IQ2_XXS,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_0,
)
from fucina.llm.kernels import reference
from fucina.llm.kernels.backend import PACK_ROWS
from fucina.llm.kernels.operations import (
    PAGE,
    Affine,
    Attend,
    KvLayer,
    MixExperts,
    Product,
    ProjectQkv,
    Weights,
)
from tests.llm.kernels.rig import Rig, Sequences, random_blocks
from tests.llm.kernels.test_attention import check_attention
from tests.llm.kernels.test_sampling import sample
from tests.simulator import SimulatedCuda


@pytest.fixture(scope="module")
def simulated_hopper():
    """With enough multiprocessors that small products and attention are split among blocks."""
    return SimulatedCuda(multiprocessors=12, hopper=True)


@pytest.fixture(params=["simulated_hopper", "cuda"])
def device(request):
    return request.getfixturevalue(request.param)


def weights_from_pieces(rig, weight_format, rows, columns, pieces):
    """Return the bytes of `pieces` matrices, drawn from a few for speed, and their values."""
    few = [random_blocks(rig.rng, weight_format, rows, columns) for _ in range(min(pieces, 7))]
    packed = [rig.backend.pack(weight_format, blocks) for blocks in few]
    values = [reference.weight_values(weight_format, blocks) for blocks in few]
    picks = rig.rng.permutation(pieces) % len(few)
    return rig.upload(np.concatenate([packed[i] for i in picks])), [values[i] for i in picks]


def affine(rig, weight_format, rows, columns):
    if rows % PACK_ROWS:
        return rig.affine(weight_format, rows, columns)
    data, values = weights_from_pieces(rig, weight_format, PACK_ROWS, columns, rows // PACK_ROWS)

    def apply(h):
        products = {key: h @ part.T for key, part in {id(part): part for part in values}.items()}
        return np.hstack([products[id(part)] for part in values])

    return Affine(Weights(data, weight_format, rows, columns)), apply


def check_product(rig, weight_format, rows, columns, counts, gated=False):
    """One set of weights, for each count. A product is normed and gated, or else accumulates."""
    up, apply_up = affine(rig, weight_format, rows, columns)
    gate, apply_gate = affine(rig, weight_format, rows, columns) if gated else (None, None)
    norm, normalise = rig.norm("rms", columns)
    for count in counts:
        x, residual = rig.normal(count, columns), rig.normal(count, rows)
        out = rig.rows(residual)
        operands = rig.count(count), rig.rows(x), up, out
        if gated:
            rig.execute(Product(*operands, norm, gate, "silu"))
            h = normalise(x)
            rig.expect_rows(out, reference.activate(apply_gate(h), "silu") * apply_up(h))
        else:
            rig.execute(Product(*operands, accumulate=True))
            rig.expect_rows(out, residual + apply_up(x))


def check_experts(rig, formats, width, hidden, experts, used, counts):
    norm, normalise = rig.norm("rms", width)
    router, router_values = rig.weights(F32, experts, width)
    weights, values = [], []
    for weight_format, shape in zip(
        formats, [(hidden, width)] * 2 + [(width, hidden)], strict=True
    ):
        data, matrices = weights_from_pieces(rig, weight_format, *shape, experts)
        weights.append(Weights(data, weight_format, *shape, experts))
        values.append(matrices)
    for count in counts:
        x = rig.normal(count, width) / 8
        buffer = rig.rows(x)
        rig.execute(MixExperts(rig.count(count), buffer, norm, router, *weights, used, "silu", 1))
        mixed = reference.mix_experts(normalise(x), router_values, values, used, "silu")
        rig.expect_rows(buffer, x + mixed)


@pytest.mark.parametrize(
    ("weight_format", "rows", "columns", "count", "gated"),
    [
        (Q4_K, 530, 2304, 1, True),
        (Q4_0, 40, 17024, 1, False),
        (Q5_K, 70, 2304, 7, False),
        (F16, 70, 576, 60, False),
        (Q6_K, 40, 1280, 130, True),
        (MXFP4, 40, 2880, 1, True),
    ],
    ids=str,
)
def test_products_of_long_rows(rig, weight_format, rows, columns, count, gated):
    check_product(rig, weight_format, rows, columns, [count], gated)


@pytest.mark.parametrize(
    ("flag", "count", "constant", "value"),
    [("product_tile=32", 70, "TOKENS", 32), ("matvec_threads=256", 1, "THREADS", 256)],
)
def test_variants_change_the_shape_of_a_block(rig, flag, count, constant, value):
    rig.backend.choices = rig.backend.choices.with_flags([flag], "cuda")
    check_product(rig, Q4_0, 20, 4096, [count])
    assert rig._launches[-1].kernel.constants[constant] == value


def test_rows_too_long_for_shared_memory_are_refused_only_as_f32(rig):
    check_product(rig, F16, 3, 49152, [1])
    check_experts(rig, (F16, F16, F16), 32, 24576, 2, 2, [1])
    with pytest.raises(UnsupportedError, match="49,152 F32 weights are too long"):
        check_product(rig, F32, 1, 49152, [1])


@pytest.mark.parametrize(
    "formats", [(Q2_K, IQ2_XXS, Q3_K), (IQ4_XS, MXFP4, IQ4_NL)], ids=["narrow", "levelled"]
)
def test_experts_of_few_bits_and_of_tables(rig, formats):
    check_experts(rig, formats, 256, 512, 3, 2, [1, 9])


@pytest.mark.parametrize("count", [5, 70])
def test_more_experts_than_a_warp_has_lanes(rig, count):
    check_experts(rig, (Q8_0, Q8_0, Q4_0), 64, 32, 41, 2, [count])


@pytest.mark.parametrize(
    ("heads", "window", "chunks"),
    [
        (Heads(11, 1, 80), 0, [(900, 1)]),
        (Heads(4, 2, 16), 500, [(1500, 1)]),
        (Heads(2, 1, 20), 0, [(100, 2)]),
        (Heads(5, 1, 24), 0, [(90, 50), (0, 1), (200, 1), (3, 30)]),
        (Heads(2, 1, 256), 40, [(100, 66)]),
        (Heads(8, 1, 320), 300, [(700, 1)]),
    ],
    ids=["large-group", "split-window", "odd-size", "runs", "runs-of-large-heads", "two-parts"],
)
def test_attention(rig, heads, window, chunks):
    check_attention(rig, heads, np.float16, window, chunks)


@pytest.mark.parametrize(("size", "kv_type"), [(512, np.uint8), (304, np.float16)], ids=str)
def test_runs_of_heads_in_two_parts(rig, size, kv_type):
    check_attention(rig, Heads(2, 1, size), kv_type, 0, [(20, 66)])
    assert rig.launched == {"find_runs", "attend_runs"} or rig.device.shared_bytes < 163 << 10


@pytest.mark.parametrize("chunks", [[(600, 1)], [(70, 66)]], ids=["token", "run"])
def test_half_attention_with_scores_past_the_range_of_exp(rig, chunks, monkeypatch):
    normal = rig.normal  # Rounding a query to halves would move such scores too far.
    monkeypatch.setattr(rig, "normal", lambda *shape: normal(*shape).astype("f2").astype("f4"))
    check_attention(rig, Heads(5, 1, 24), np.float16, 0, chunks, sharpness=40.0)


@pytest.mark.parametrize(
    "choices",
    [{"top_p": 0.999}, {"top_p": 0.5, "min_p": 0.2}, {"top_k": 900, "top_p": 0.9}],
    ids=str,
)
def test_sampling_past_the_shortlist_and_with_more_rows_than_blocks(rig, choices):
    sample(rig, 2 * rig.normal(14, 3001), [(5, 2.0, 1.0)], **choices)


# The rest needs a GPU's speed or memory.


@pytest.mark.parametrize(
    ("weight_format", "rows", "columns", "gated"),
    [
        (Q4_K, 14336, 4096, True),
        (Q4_K, 4096, 14336, False),
        (Q6_K, 4096, 14336, False),
        (Q4_K, 4096, 4096, False),
        (Q4_K, 8192, 2048, True),
        (Q6_K, 2048, 8192, False),
        (Q8_0, 14336, 4096, True),
        (F16, 4096, 4096, True),
        *((each, 4096, 4096, True) for each in (Q2_K, Q3_K, IQ4_NL, IQ4_XS, IQ2_XXS)),
        (MXFP4, 2880, 2880, True),
    ],
    ids=str,
)
def test_full_size_products(cuda, weight_format, rows, columns, gated):
    check_product(Rig(cuda), weight_format, rows, columns, [1, 8, 16, 30, 64, 1100], gated)


@pytest.mark.parametrize(("rows", "columns"), [(128256, 4096), (151936, 2048)])
def test_full_size_heads(cuda, rows, columns):
    rig = Rig(cuda)
    (head, apply), (norm, normalise) = affine(rig, Q6_K, rows, columns), rig.norm("rms", columns)
    x = rig.normal(64, columns)
    for count in 1, 8, 64:
        chosen, out = rig.rng.permutation(64)[:count].astype(np.int32), rig.output(count, rows)
        rig.execute(Product(rig.count(count), rig.rows(x), head, out, norm, rows=rig.rows(chosen)))
        rig.expect_rows(out, apply(normalise(x[chosen])))


@pytest.mark.parametrize("chunks", [[(70, 1)], [(9, 1)] * 8, [(9, 1)] * 64, [(5, 1100)]], ids=len)
def test_full_size_qkv(cuda, chunks):
    rig, heads = Rig(cuda), Heads(32, 8, 128)
    step, (norm, normalise) = Sequences(rig, chunks), rig.norm("rms", 4096)
    parts = (Q4_K, 4096), (Q4_K, 1024), (Q6_K, 1024)
    affines, maps = zip(*(affine(rig, *part, 4096) for part in parts), strict=True)
    x, queries = rig.normal(step.count, 4096), rig.output(step.count, 4096)
    turns = reference.turns(step.positions, rig.rng.random(64))
    kv = step.upload_pool(step.empty_pool(heads), heads, np.float16)

    inputs = rig.rows(x), norm, *affines, rig.rows(turns.astype(np.float32))
    rig.execute(ProjectQkv(step.batch, *inputs, kv, queries))

    q, k, v = (apply(normalise(x)).reshape(step.count, -1, 128) for apply in maps)
    rig.expect_rows(queries, reference.rotate(q, turns).reshape(step.count, -1))
    stored = step.read_pool(kv)[step.slots(step.sequences, step.positions)]
    compare("pool", stored, np.stack([reference.rotate(k, turns), v], 1), rig.tolerance(kv.pool))


@pytest.mark.parametrize(
    ("experts", "counts"), [(128, [1, 8, 40]), (16, [130])], ids=["all", "crowded"]
)
def test_full_size_experts(cuda, experts, counts):
    check_experts(Rig(cuda), (Q4_K, Q4_K, Q6_K), 2048, 768, experts, 8, counts)


def test_full_size_experts_of_mxfp4(cuda):
    check_experts(Rig(cuda), (MXFP4,) * 3, 2880, 2880, 32, 4, [1, 8, 130])


@pytest.mark.parametrize("chunks", [[(8192, 1)], [(500, 1)] * 40, [(1000, 130)]], ids=len)
@pytest.mark.parametrize(
    "heads", [Heads(32, 8, 128), Heads(32, 4, 128), Heads(8, 8, 64), Heads(16, 2, 512)], ids=str
)
def test_full_size_attention(cuda, heads, chunks):
    check_attention(Rig(cuda), heads, np.float16, 0, chunks)


@pytest.mark.parametrize("count", [1, 70])
def test_pages_past_two_to_the_31_elements(cuda, count):
    """With every value alike, attention gives that value, if both kernels find the same page."""
    rig, heads = Rig(cuda), Heads(2, 1, 128)
    step = Sequences(rig, [(0, count)])
    page_shape = (2, 2, 1, PAGE * 128)
    first_page = 2**31 // np.prod(page_shape) + 1
    cuda.write(step.batch.page_table, (step.table + first_page).astype(np.int32))
    kv = KvLayer(cuda.allocate((first_page + step.pages, *page_shape), np.float16), 1, heads)
    norm, normalise = rig.norm("rms", 64)
    affines, maps = zip(*(rig.affine(F16, rows, 64) for rows in (256, 128, 128)), strict=True)
    x, queries, out = rig.normal(1, 64).repeat(count, 0), *(rig.output(count, 256) for _ in "qo")

    rig.execute(ProjectQkv(step.batch, rig.rows(x), norm, *affines, None, kv, queries))
    rig.execute(Attend(step.batch, queries, kv, 0.1, 0, out))

    rig.expect_rows(out, np.tile(maps[2](normalise(x)), 2))
    assert cuda.read(kv.pool[first_page:]).any()
