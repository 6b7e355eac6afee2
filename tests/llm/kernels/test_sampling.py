import numpy as np
import pytest

from fucina.llm.kernels import reference
from fucina.llm.kernels.operations import ADJUSTMENT, NOT_FINITE, SAMPLING, Sample

VOCABULARY = 3001
DEFAULTS = {"temperature": 1.0, "top_p": 1.0}


def sample(rig, logits, adjustments=(), allowed=None, **choices):
    """Sample each row with its own draw; return the tokens, checked against the reference."""
    count, vocabulary = logits.shape
    settings = np.zeros(count, SAMPLING)
    settings["uniform"] = rig.rng.random(count, np.float32)
    settings["first_adjustment"], settings["adjustment_count"] = 1, len(adjustments)
    settings["masked"] = allowed is not None
    for name, value in (DEFAULTS | choices).items():
        settings[name] = value
    table = np.array([(0, 1.0, 1e3), *adjustments], ADJUSTMENT)
    bits = np.zeros((count, -(-vocabulary // 32) * 32), np.uint8)
    bits[:, allowed or []] = 1
    masks = np.packbits(bits, axis=1, bitorder="little").view(np.uint32)
    out = rig.allocate((rig.capacity(count),), np.int32)

    inputs = rig.rows(logits), rig.rows(settings), rig.upload(table), rig.rows(masks)
    rig.execute(Sample(rig.count(count), *inputs, out))

    rig.expect_unwritten(out[count:])
    tokens = rig.device.read(out[:count])
    for row, token in enumerate(tokens):
        shares = reference.token_probabilities(logits[row], settings[row], table[1:], masks[row])
        # Float32 sums may move the boundary between two tokens by this much.
        uniform = float(settings["uniform"][row])
        first, last = (reference.draw(shares, max(uniform + d, 0)) for d in (-2e-6, 2e-6))
        assert first <= token <= last
        assert token == NOT_FINITE or shares[token] > 0
    return tokens


@pytest.mark.parametrize(
    "choices",
    [
        {},
        {"temperature": 0.0},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
        {"top_k": 1},
        {"top_k": 2000, "temperature": 5.0},
        {"top_k": 10 * VOCABULARY},
        {"top_p": 0.9},
        {"top_p": 1e-6},
        {"min_p": 0.05, "temperature": 1.5},
        {"temperature": 1e-6},
    ],
    ids=lambda choices: "-".join(f"{name}={value}" for name, value in choices.items()),
)
def test_sampling(rig, choices):
    sample(rig, 3 * rig.normal(8, VOCABULARY), **choices)


@pytest.mark.parametrize("choices", [{"temperature": 0.0}, {"top_k": 40, "top_p": 0.95}, {}])
def test_sampling_one_row_of_a_large_vocabulary(rig, choices):
    sample(rig, 4 * rig.normal(1, 128256), **choices)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_extreme_draws_give_kept_tokens(rig, uniform):
    sample(rig, 3 * rig.normal(8, VOCABULARY), top_k=5, uniform=uniform)


def test_ties_are_kept_by_filters_and_go_to_the_first_when_greedy(rig):
    logits = np.zeros((8, VOCABULARY), np.float32)
    assert len(set(sample(rig, logits, top_k=2, top_p=0.1))) > 4
    logits[:, [2999, 1500, 77]] = 1
    assert set(sample(rig, logits, temperature=0.0)) == {77}


def test_penalties_and_biases(rig):
    logits = np.full((8, VOCABULARY), -9, np.float32)
    logits[:, [5, 6, 7, 8]] = 4, 3, -1, 9
    ban = (8, 1.0, -np.inf)
    assert set(sample(rig, logits, [ban, (5, 2.0, 0.0)], temperature=0.0)) == {6}
    assert set(sample(rig, logits, [ban, (7, 2.0, 5.5)], temperature=0.0)) == {5}
    assert set(sample(rig, logits, [ban, (7, 2.0, 6.5)], temperature=0.0)) == {7}
    assert 8 not in sample(rig, logits, [ban, (5, 1.3, -0.5), (3000, 1.0, 12.0)], top_k=3)


def test_a_mask_leaves_only_its_tokens(rig):
    logits = rig.normal(8, VOCABULARY)
    assert set(sample(rig, logits, allowed=[0, 33, 3000], top_k=40)) <= {0, 33, 3000}
    assert set(sample(rig, logits, allowed=[])) == {NOT_FINITE}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite_are_reported(rig, temperature):
    logits = rig.normal(8, VOCABULARY)
    logits[[0, 1, 2], [3000, 0, 1234]] = np.nan, np.inf, -np.inf
    tokens = sample(rig, logits, temperature=temperature)
    assert (tokens == NOT_FINITE).tolist() == [True] * 3 + [False] * 5
