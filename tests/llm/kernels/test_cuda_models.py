"""Whole models on the CUDA backend: float16, the deterministic mode, and layers of full width."""

from functools import partial

import numpy as np
import pytest
import torch

import fucina
from fucina.llm.families import build_graph
from fucina.llm.gguf import read_gguf
from fucina.llm.kernels.cuda import CudaBackend
from fucina.llm.runtime.deployment import deploy
from fucina.llm.runtime.engine import Chunk, Engine
from fucina.llm.runtime.loading import start_engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.sampling import GREEDY
from tests.llm.checkpoints import VOCABULARY, reference_logits, tiny_checkpoint
from tests.llm.measures import chunked_logits, mean_kl


def shape(width, heads, kv_heads, size, hidden, layers=2, **others):
    return {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "max_position_embeddings": 8192,
        **others,
    }


def text(length):
    return np.random.default_rng(0).integers(0, VOCABULARY, length).tolist()


@pytest.fixture(params=[pytest.param("simulated", marks=pytest.mark.slow), "cuda"])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("kind", "used"),
    [
        ("gemma4", ""),
        ("phi3", ""),
        ("gpt_oss", "num_experts_per_tok"),
        ("gemma4moe", "top_k_experts"),
        ("qwen35moe", "num_experts_per_tok"),
    ],
)
def test_families_agree_with_transformers_on_the_tensor_cores(gpu, tmp_path, kind, used):
    """Every expert is used: in so short a text, one near-tied route would decide the mean."""
    tokens = text(110)
    expected = reference_logits(
        tiny_checkpoint(kind, tmp_path, **{used: 6} if used else {}), tokens
    )
    artifact = read_gguf(fucina.compile(tmp_path, tmp_path / "model.gguf", "F16"))
    engine = start_engine(artifact, gpu, Limits())
    assert mean_kl(expected, chunked_logits(engine, tokens, [100, 1, 1, 8])) < 1e-3


def check_deterministic(device, folder, kind, settings, chunkings):
    tiny_checkpoint(kind, folder, **settings)
    artifact = read_gguf(fucina.compile(folder, folder / "model.gguf", "Q4_0"))
    graph = build_graph(artifact.metadata, artifact.tensors, "model")
    formats = {name: tensor.format for name, tensor in artifact.tensors.items()}
    backend = CudaBackend(device, deterministic=True)
    engine = Engine(graph, formats, backend, partial(deploy, artifact), Limits(1024))
    tokens = text(sum(chunkings[0]))
    first, *others = (chunked_logits(engine, tokens, sizes) for sizes in chunkings)
    assert first.std() > 0.5
    assert all(np.array_equal(first, logits) for logits in others)
    return engine, tokens, first


def test_deterministic_logits_in_the_simulator(simulated, tmp_path):
    check_deterministic(simulated, tmp_path, "llama", shape(64, 2, 1, 32, 512, 1), [[4], [3, 1]])


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen35moe"])
def test_deterministic_logits_with_sinks_or_recurrent_state(gpu, tmp_path, kind):
    check_deterministic(
        gpu, tmp_path, kind, {"max_position_embeddings": 1024}, [[20], [1, 8, 3, 8]]
    )


@pytest.mark.parametrize("kind", ["llama", "qwen3moe"])
def test_deterministic_logits_are_the_same_bits_in_any_step(cuda, tmp_path, kind):
    chunkings = [[128] * 4, [1, 7, 16, 30, 60, 128, 128, 128, 13, 1]]
    engine, tokens, logits = check_deterministic(
        cuda, tmp_path, kind, shape(1024, 8, 2, 128, 2048), chunkings
    )
    other, own = engine.pages.open(), engine.pages.open()
    engine.step([Chunk(other, tokens[:300]), Chunk(own, tokens, [GREEDY] * 5)])
    assert np.array_equal(engine.logits(), logits[-5:])


# Each bucket is judged on ROUNDS × ROWS positions, so that one near-tied route can't decide a mean.
ROUNDS, ROWS = 4, 128
LONGEST = ROUNDS * (CudaBackend.buckets[-1] // 2 + 1)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# All are used. With 4 of 32, about 2% of positions differ by far more than all others together.
BIASED_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 128}
LARGE_HEADS = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
full_width = pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", shape(2048, 32, 32, 64, 8192)),
        ("llama", shape(4096, 32, 8, 128, 14336)),
        ("qwen3moe", shape(2048, 32, 4, 128, 768, **EXPERTS)),
        ("gpt_oss", shape(2880, 64, 8, 64, 2880, **BIASED_EXPERTS)),
        ("gemma4", shape(1536, 8, 1, 256, 6144, layers=4, **LARGE_HEADS)),
        ("qwen35", shape(2048, 16, 2, 256, 6144, **RECURRENT)),
    ],
    ids=["1.7b", "8b", "30b-a3b", "sinks", "large-heads", "recurrent"],
)


def logits_at_every_bucket(device, path, limits):
    """Yield each bucket, some positions of the text, and their logits from steps of that size.

    Up to `ROWS`, a step decodes one token of many sequences. Larger ones read a prompt.
    """
    engine, tokens = start_engine(read_gguf(path), device, limits), text(LONGEST)
    sequences = [engine.pages.open() for _ in range(ROWS)]
    for index, sequence in enumerate(sequences):
        engine.step([Chunk(sequence, tokens[: ROUNDS * index + 1])])
    for bucket in CudaBackend.buckets:
        size, positions, rows = bucket // 2 + 1, [], []
        if bucket <= ROWS:
            for first in range(0, ROUNDS * ROWS, size):
                batch = [sequences[(first + index) % ROWS] for index in range(size)]
                positions += [each.length for each in batch]
                engine.step([Chunk(each, [tokens[each.length]], [GREEDY]) for each in batch])
                rows.append(engine.logits())
        else:
            engine.pages.rewind(sequences[0], 0)
            for end in range(size, ROUNDS * size + 1, size):
                positions += range(end - ROWS, end)
                engine.step([Chunk(sequences[0], tokens[end - size : end], [GREEDY] * ROWS)])
                rows.append(engine.logits())
        yield bucket, positions, np.concatenate(rows)


def full_width_checkpoint(kind, folder, settings):
    """Save weights of 16 bits, as real ones are, and return transformers' float32 logits.

    Those are computed on the GPU, if PyTorch can use it.
    """
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = tiny_checkpoint(kind, folder, stored=torch.float16, **settings)
    model.config._experts_implementation = "eager"  # The grouped product is for 16 bits.
    return reference_logits(model, text(LONGEST))


@pytest.mark.slow
@full_width
def test_full_width_layers_agree_with_transformers(cuda, tmp_path, kind, settings):
    expected = full_width_checkpoint(kind, tmp_path, settings)
    path = fucina.compile(tmp_path, tmp_path / "model.gguf", "F16")
    errors = {
        bucket: mean_kl(expected[positions], logits)
        for bucket, positions, logits in logits_at_every_bucket(cuda, path, Limits())
    }
    print("Mean KL by bucket:", {bucket: f"{error:.1e}" for bucket, error in errors.items()})
    assert all(error < 1e-3 for error in errors.values())


@pytest.mark.slow
@full_width
def test_full_width_quantised_layers_lose_no_more_than_their_weights(
    cuda, tmp_path, kind, settings
):
    expected = full_width_checkpoint(kind, tmp_path, settings)
    path = fucina.compile(tmp_path, tmp_path / "model.gguf", "Q4_0")
    same_weights = fucina.compile(path, tmp_path / "widened.gguf", "F16")
    runs = (logits_at_every_bucket(cuda, each, Limits()) for each in (path, same_weights))
    ratios = {
        bucket: mean_kl(expected[positions], logits) / mean_kl(expected[positions], widened)
        for (bucket, positions, logits), (_, _, widened) in zip(*runs, strict=True)
    }
    print("KL over that of the weights alone:", {b: round(ratio, 3) for b, ratio in ratios.items()})
    assert all(ratio <= 1.1 for ratio in ratios.values())
