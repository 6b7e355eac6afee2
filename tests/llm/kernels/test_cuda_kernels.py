"""Paths of the CUDA kernels that the cases for all backends are too small to reach."""

import numpy as np
import pytest

from fucina.errors import UnsupportedError
from fucina.llm.compiler.graph import Heads
from fucina.llm.formats import F16, F32, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0
from fucina.llm.kernels import reference
from fucina.llm.kernels.operations import PAGE, Attend, KvLayer, MixExperts, Product, ProjectQkv
from tests.llm.kernels.rig import Rig, Sequences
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


def check_product(rig, weight_format, rows, columns, counts, gated=False):
    """One set of weights, for each count. A product is normed and gated, or else accumulates."""
    up, apply_up = rig.affine(weight_format, rows, columns)
    gate, apply_gate = rig.affine(weight_format, rows, columns) if gated else (None, None)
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
    shapes = (hidden, width), (hidden, width), (width, hidden)
    parts = [rig.weights(f, *shape, experts) for f, shape in zip(formats, shapes, strict=True)]
    weights, values = zip(*parts, strict=True)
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
    ],
    ids=str,
)
def test_products_of_long_rows(rig, weight_format, rows, columns, count, gated):
    check_product(rig, weight_format, rows, columns, [count], gated)


def test_a_row_that_shared_memory_cannot_hold_is_refused(rig):
    with pytest.raises(UnsupportedError, match="65,536 F16 weights are too long"):
        check_product(rig, F16, 1, 65536, [1])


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
    ],
    ids=["large-group", "split-window", "odd-size", "runs", "runs-of-large-heads"],
)
def test_attention(rig, heads, window, chunks):
    check_attention(rig, heads, np.float16, window, chunks)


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
        (Q8_0, 4096, 4096, False),
        (F16, 4096, 4096, True),
    ],
    ids=str,
)
def test_full_size_products(cuda, weight_format, rows, columns, gated):
    check_product(Rig(cuda), weight_format, rows, columns, [1, 8, 16, 30, 64, 300], gated)


def test_full_size_experts(cuda):
    check_experts(Rig(cuda), (Q4_K, Q4_K, Q6_K), 2048, 768, 16, 8, [1, 8, 130])


@pytest.mark.parametrize("chunks", [[(8192, 1)], [(500, 1)] * 40, [(1000, 130)]], ids=len)
@pytest.mark.parametrize("heads", [Heads(32, 8, 128), Heads(32, 4, 128), Heads(8, 8, 64)], ids=str)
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
