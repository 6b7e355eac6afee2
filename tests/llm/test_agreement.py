"""Whole small models, on every backend, against transformers."""

import functools

import numpy as np
import pytest

from fucina.llm.artifact import compile_artifact
from fucina.llm.gguf import read_gguf
from fucina.llm.runtime.engine import Chunk
from fucina.llm.runtime.loading import start_engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.sampling import GREEDY
from tests.llm.checkpoints import KINDS, VOCABULARY, reference_logits, tiny_checkpoint
from tests.llm.measures import chunked_logits, log_probabilities, mean_kl

TEXT = np.random.default_rng(0).integers(0, VOCABULARY, 150).tolist()
CHUNKS = [60, 10, 1, 1, 3, 1, 52, 1, 20, 1]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Give a kind's artifact in some format, and transformers' logits for `TEXT`."""

    @functools.cache
    def checkpoint(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, reference_logits(tiny_checkpoint(kind, folder), TEXT)

    @functools.cache
    def artifact(kind, quant):
        folder, expected = checkpoint(kind)
        return read_gguf(compile_artifact(folder, folder / f"{quant}.gguf", quant)), expected

    return artifact


@pytest.mark.parametrize("kind", KINDS)
def test_f32_agrees_with_transformers_through_prompts_and_cached_decoding(tiny, device, kind):
    artifact, expected = tiny(kind, "F32")
    logits = chunked_logits(start_engine(artifact, device, Limits(kv="f32")), TEXT, CHUNKS)
    assert np.abs(log_probabilities(logits) - log_probabilities(expected)).max() < 2e-3


@pytest.mark.parametrize("kind", ["llama3", "gpt2", "granitemoe"])
def test_f16_agrees_with_transformers(tiny, device, kind):
    artifact, expected = tiny(kind, "F16")
    logits = chunked_logits(start_engine(artifact, device, Limits()), TEXT, CHUNKS)
    assert mean_kl(expected, logits) < 1e-3


@pytest.mark.parametrize("kind", ["mistral", "granitemoe"])
def test_quantised_kernels_lose_little_beyond_the_weights(tiny, device, cpu, kind, tmp_path):
    artifact, expected = tiny(kind, "Q4_0")
    same_weights = read_gguf(compile_artifact(artifact.path, tmp_path / "widened.gguf", "F32"))
    quantised = chunked_logits(start_engine(artifact, device, Limits()), TEXT, CHUNKS)
    exact = chunked_logits(start_engine(same_weights, cpu, Limits(kv="f32")), TEXT, CHUNKS)
    assert mean_kl(expected, quantised) <= 1.1 * mean_kl(expected, exact)
    assert mean_kl(exact, quantised) <= 0.1 * mean_kl(expected, exact)


def test_q8_0_keys_and_values_take_half_the_bytes_and_lose_little(tiny, device):
    artifact, expected = tiny("qwen3", "F32")
    engines = [start_engine(artifact, device, Limits(kv=kv)) for kv in ("q8_0", "f16")]
    assert engines[0].plan.kv_bytes / engines[1].plan.kv_bytes == 34 / 64
    assert mean_kl(expected, chunked_logits(engines[0], TEXT, CHUNKS)) < 1e-3


def test_sequences_in_one_step_do_not_see_each_other(tiny, device):
    artifact, expected = tiny("llama", "F32")
    engine = start_engine(artifact, device, Limits(kv="f32"))
    early, late, other = (engine.pages.open() for _ in range(3))
    engine.step([Chunk(late, TEXT[:40]), Chunk(other, TEXT[::-1][:9])])
    engine.step([Chunk(other, TEXT[:30]), Chunk(early, TEXT[:3]), Chunk(late, TEXT[40:70])])
    engine.pages.rewind(late, 60)
    drawn = engine.step(
        [
            Chunk(late, TEXT[60:61], [GREEDY]),
            Chunk(other, [5]),
            Chunk(early, TEXT[3:38], [GREEDY, GREEDY]),
        ]
    )
    wanted = expected[[60, 36, 37]]
    assert np.abs(log_probabilities(engine.logits()) - log_probabilities(wanted)).max() < 2e-3
    assert drawn == wanted.argmax(axis=1).tolist()
