"""The harness guards every workspace too, so each case here also checks its bounds."""

import numpy as np
import pytest

from fucina.llm.formats import F16, F32, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0
from fucina.llm.kernels import reference
from fucina.llm.kernels.operations import MixExperts

EXPERTS, USED = 7, 3
SHAPES = {
    # Formats of gate, up and down; width; hidden width. Few of these fill a group of lanes.
    "f32": ((F32, F32, F32), 44, 21),
    "f16": ((F16, F16, F16), 72, 40),
    "blocks": ((Q4_0, Q8_0, Q5_0), 160, 96),
    "k-formats": ((Q4_K, Q4_K, Q6_K), 256, 256),
}


def check_experts(rig, shape, count, choose_router):
    (gate_format, up_format, down_format), width, hidden = SHAPES[shape]
    norm, normalise = rig.norm("rms", width)
    gate, gate_values = rig.weights(gate_format, hidden, width, EXPERTS)
    up, up_values = rig.weights(up_format, hidden, width, EXPERTS)
    down, down_values = rig.weights(down_format, width, hidden, EXPERTS)
    x = rig.normal(count, width) / 8
    x[:, 0] = 0.3  # A direction that all tokens share, for the router to steer by.
    router_values = choose_router(rig.normal(EXPERTS, width) / np.float32(width**0.5))
    router, _ = rig.pack(F32, [router_values.view(np.uint8)], width)
    buffer = rig.rows(x)

    rig.execute(
        MixExperts(rig.count(count), buffer, norm, router, gate, up, down, USED, "silu", 4.0)
    )

    networks = gate_values, up_values, down_values
    mixed = reference.mix_experts(normalise(x), router_values, networks, USED, "silu")
    rig.expect_rows(buffer, x + 4.0 * mixed)
    scores = normalise(x) @ router_values.T
    chosen = np.argsort(-scores, kind="stable")[:, :USED]
    return np.bincount(chosen.ravel(), minlength=EXPERTS)


@pytest.mark.parametrize("count", [1, 3, 50])
@pytest.mark.parametrize("shape", SHAPES)
def test_experts(rig, shape, count):
    check_experts(rig, shape, count, lambda router: router)


@pytest.mark.parametrize("shape", ["f32", "blocks"])
def test_one_expert_takes_every_token_of_a_full_bucket_and_two_take_none(rig, shape):
    def steer(router):
        router[4, 0], router[[0, 6], 0] = 8, -20
        return router

    count = rig.capacity(50)
    loads = check_experts(rig, shape, count, steer)
    assert (loads[4], loads[0], loads[6]) == (count, 0, 0)


@pytest.mark.parametrize("count", [1, 50])
def test_tied_scores_choose_the_first_experts(rig, count):
    loads = check_experts(rig, "f32", count, np.zeros_like)
    assert loads.tolist() == [count] * USED + [0] * (EXPERTS - USED)


@pytest.mark.parametrize("count", [1, 50])
def test_a_token_of_nans_is_routed_within_bounds(rig, count):
    (_, width, hidden), norm = SHAPES["f32"], rig.norm("rms", SHAPES["f32"][1])[0]
    shapes = (hidden, width), (hidden, width), (width, hidden)
    networks = [rig.weights(F32, *shape, EXPERTS)[0] for shape in shapes]
    x = rig.normal(count, width)
    x[0] = np.nan
    buffer, router = rig.rows(x), rig.weights(F32, EXPERTS, width)[0]
    rig.execute(MixExperts(rig.count(count), buffer, norm, router, *networks, USED, "silu", 4.0))
    finite = np.isfinite(rig.device.read(buffer[:count])).all(axis=1)
    assert finite.tolist() == [False] + [True] * (count - 1)
