"""Whole small models, on every backend, against transformers."""

import functools

import numpy as np
import pytest
import transformers

import fucina
from fucina.device.cpu import CpuDevice
from fucina.llm.gguf import read_gguf
from fucina.llm.runtime.engine import Chunk
from fucina.llm.runtime.loading import start_engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.sampling import GREEDY
from tests.llm.checkpoints import KINDS, VOCABULARY, reference_logits, tiny_checkpoint
from tests.llm.ggufs import without_fucina_keys
from tests.llm.measures import chunked_logits, log_probabilities, mean_kl

TEXT = np.random.default_rng(0).integers(0, VOCABULARY, 150).tolist()
CHUNKS = [60, 10, 1, 1, 3, 1, 52, 1, 20, 1]
QUICK = ("llama3", "gpt2", "granitemoe", "qwen3")


def on_every_backend(*kinds):
    """The stand-ins for other machines take all but the `QUICK` kinds in slow runs only."""
    cases = [
        pytest.param(
            backend,
            kind,
            marks=[] if kind in QUICK or backend in ("cpu", "cuda") else [pytest.mark.slow],
        )
        for backend in ("cpu", "portable", "simulated", "cuda")
        for kind in kinds
    ]
    return pytest.mark.parametrize(("device", "kind"), cases, indirect=["device"])


def largest_error(logits, expected):
    return np.abs(log_probabilities(logits) - log_probabilities(expected)).max()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Give a kind's artifact in some format, without our keys, and transformers' logits."""

    @functools.cache
    def checkpoint(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, reference_logits(tiny_checkpoint(kind, folder), TEXT)

    @functools.cache
    def artifact(kind, quant):
        folder, expected = checkpoint(kind)
        path = fucina.compile(folder, folder / "whole.gguf", quant)
        return read_gguf(without_fucina_keys(path, folder / f"{quant}.gguf")), expected

    return artifact


@on_every_backend(*KINDS)
def test_f32_agrees_with_transformers_through_prompts_and_cached_decoding(tiny, device, kind):
    artifact, expected = tiny(kind, "F32")
    logits = chunked_logits(start_engine(artifact, device, Limits(kv="f32")), TEXT, CHUNKS)
    assert largest_error(logits, expected) < 2e-3


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_agrees_as_it_is_loaded(request, tiny, backend, kind):
    request.getfixturevalue(backend)
    artifact, expected = tiny(kind, "F32")
    with fucina.load(artifact.path.parent, backend, quant="F32", kv="f32", threads=1) as model:
        assert largest_error(model.logits(TEXT), expected) < 2e-3


@on_every_backend("phi3")
def test_the_context_chooses_the_factors_of_long_rope(tiny, device, kind):
    artifact, beyond = tiny(kind, "F32")
    model = transformers.AutoModelForCausalLM.from_pretrained(artifact.path.parent)
    within = reference_logits(model, TEXT[:64])
    assert largest_error(within, beyond[:64]) > 0.5
    for context, expected in ((64, within), (65, beyond[:64])):
        engine = start_engine(artifact, device, Limits(context, "f32"))
        assert largest_error(chunked_logits(engine, TEXT[:64], [60, 3, 1]), expected) < 2e-3


@pytest.mark.parametrize("kind", ["qwen35moe", "gemma4", "gpt_oss"])
def test_the_same_bits_for_any_chunks_batch_and_threads(tiny, cpu, kind):
    artifact, rng = tiny(kind, "F32")[0], np.random.default_rng(0)
    with CpuDevice(threads=1) as alone:
        expected = chunked_logits(start_engine(artifact, alone, Limits(kv="f32")), TEXT, [1] * 150)
    engine = start_engine(artifact, cpu, Limits(kv="f32"))
    chunked_logits(engine, TEXT[:9], [9])  # It leaves a state in the first slot.
    own, *others = (engine.pages.open() for _ in range(3))
    for size in CHUNKS:
        first = own.length
        before, after = (Chunk(each, TEXT[: rng.integers(1, 6)]) for each in others)
        engine.step([before, Chunk(own, TEXT[first : first + size], [GREEDY] * size), after])
        assert np.array_equal(engine.logits(), expected[first : first + size])


@on_every_backend("llama3", "gpt2", "granitemoe")
def test_f16_agrees_with_transformers(tiny, device, kind):
    artifact, expected = tiny(kind, "F16")
    logits = chunked_logits(start_engine(artifact, device, Limits()), TEXT, CHUNKS)
    assert mean_kl(expected, logits) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4", "qwen35", "phi3"])
def test_f16_agrees_in_layers_of_other_kinds(tiny, device, kind):
    artifact, expected = tiny(kind, "F16")
    logits = chunked_logits(start_engine(artifact, device, Limits()), TEXT, CHUNKS)
    assert mean_kl(expected, logits) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4", "qwen35"])
def test_q8_0_keys_and_values_in_layers_of_other_kinds(tiny, device, kind):
    artifact, expected = tiny(kind, "F32")
    logits = chunked_logits(start_engine(artifact, device, Limits(kv="q8_0")), TEXT, CHUNKS)
    assert mean_kl(expected, logits) < 1e-3


@pytest.mark.parametrize("kind", ["mistral", "granitemoe"])
def test_quantised_kernels_lose_little_beyond_the_weights(tiny, device, cpu, kind, tmp_path):
    artifact, expected = tiny(kind, "Q4_0")
    same_weights = read_gguf(fucina.compile(artifact.path, tmp_path / "widened.gguf", "F32"))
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
