"""Real weights: against transformers, and against llama.cpp on the files that it quantises."""

import ctypes
import functools
import os

import numpy as np
import pytest
import torch
import transformers

import fucina
from tests.llm.checkpoints import reference_logits
from tests.llm.ggufs import without_fucina_keys
from tests.llm.measures import log_probabilities, mean_kl

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STORY = (
    "A forge needs three things: fuel, air and iron. The smith lights the coal before dawn, works "
    "the bellows until the fire turns white, and lays the first bar in it. By 9:30 she has made 24 "
    'nails, 2 hinges and a hook for the baker\'s oven. "Will it hold?" he asks. She only nods.\n\n'
    "def area(radius):\n    return 3.14159 * radius ** 2\n\nBatti il ferro finché è caldo."
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_the_demo_answers():
    with fucina.load(SMOL, "cpu") as model:
        reply = model.generate([{"role": "user", "content": "What is the capital of France?"}])
    # Whether it stops there is a near tie, which differs between instruction sets.
    assert reply.text.startswith("The capital of France is Paris.")


@pytest.mark.parametrize("name", [SMOL, slow(GPT2), slow(GRANITE)])
def test_f32_agrees_with_transformers(name, tmp_path):
    with fucina.load(fucina.compile(name, tmp_path / "f32.gguf", "F32"), "cpu", kv="f32") as model:
        prompt = model.tokenizer.encode(STORY * 2)
        reply = model.generate(prompt, max_tokens=24, ignore_eos=True).token_ids
        logits = model.logits(prompt + reply)
    (tmp_path / "f32.gguf").unlink()
    assert reply == logits[len(prompt) - 1 : -1].argmax(axis=1).tolist()

    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = reference_logits(oracle, prompt + reply)
    errors = np.abs(log_probabilities(logits) - log_probabilities(expected)).max(axis=1)
    print(f"{name}: {len(errors)} positions, largest error {errors.max():.1e}")
    # Near-tied routes may flip in a model with experts.
    assert (~(errors < 2e-3)).mean() <= (0.01 if name == GRANITE else 0)


@pytest.mark.slow
def test_a_model_of_three_billion_weights_agrees_with_transformers(tmp_path):
    """Its weights are BF16, and both sides widen them only as they use them."""
    path, question = tmp_path / "bf16.gguf", "What is the capital of France?"
    messages = [{"role": "system", "content": "/no_think"}, {"role": "user", "content": question}]
    with fucina.load(fucina.compile(SMOL3, path, "BF16"), "cpu", kv="f32", context=512) as model:
        prompt = model.tokenizer.encode_chat(messages)
        reply = model.generate(prompt, max_tokens=10, temperature=0)
        logits = model.logits(prompt + reply.token_ids)
    path.unlink()
    assert "Paris" in reply.text

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL3)
    assert (
        prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOL3, dtype=torch.bfloat16)
    oracle.model.embed_tokens.float()
    for layer in oracle.model.layers:
        layer.register_forward_pre_hook(lambda module, _: module.float() and None)
        layer.register_forward_hook(lambda module, *_: module.to("meta") and None)
    expected = reference_logits(oracle, prompt + reply.token_ids)
    error = np.abs(log_probabilities(logits) - log_probabilities(expected)).max()
    print(f"{SMOL3}: {len(logits)} positions, largest error {error:.1e}: {reply.text!r}")
    assert error < 2e-3


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("llama_cpp", reason="needs llama-cpp-python")


@pytest.fixture(scope="module")
def f16(tmp_path_factory, test_data, peer):
    """Give a model's F16 artifact, chunks of real text, and each engine's logits for them."""

    @functools.lru_cache(1)
    def prepare(name):
        path = fucina.compile(name, tmp_path_factory.mktemp("f16") / "f16.gguf", "F16")
        text = (test_data / "text" / "eval.txt").read_text(encoding="utf-8")
        chunks = np.reshape(fucina.load_tokenizer(path).encode(text)[:1024], (4, 256)).tolist()
        return path, chunks, our_logits(path, chunks), peer_logits(peer, path, chunks)

    return prepare


def our_logits(path, chunks):
    with fucina.load(path, "cpu", context=256) as model:
        return np.concatenate([model.logits(chunk) for chunk in chunks])


def peer_logits(peer, path, chunks):
    engine, parts = peer.Llama(str(path), n_ctx=256, logits_all=True, verbose=False), []
    for chunk in chunks:
        engine.reset()
        engine.eval(chunk)
        parts.append(engine.scores[: len(chunk)].copy())
    engine.close()
    return np.concatenate(parts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "preset"),
    [
        *((SMOL, preset) for preset in ("BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_1", "Q4_K_M")),
        *((GPT2, preset) for preset in ("Q5_0", "Q5_K_M", "Q6_K")),
        *((GRANITE, preset) for preset in ("Q8_0", "Q4_0", "Q4_K_M")),
    ],
)
def test_its_files_lose_no_more_here_than_in_llama_cpp(peer, f16, name, preset, tmp_path):
    source, chunks, our_f16, peer_f16 = f16(name)
    assert mean_kl(peer_f16, our_f16) < 1e-3

    settings = peer.llama_model_quantize_default_params()
    settings.ftype = getattr(peer, f"LLAMA_FTYPE_MOSTLY_{preset}")
    paths = map(os.fsencode, (source, tmp_path / "theirs.gguf"))
    assert peer.llama_model_quantize(*paths, ctypes.byref(settings)) == 0
    ours = our_logits(tmp_path / "theirs.gguf", chunks)
    theirs = peer_logits(peer, tmp_path / "theirs.gguf", chunks)
    here, there = mean_kl(peer_f16, ours), mean_kl(peer_f16, theirs)
    print(f"{name} {preset}: KL {here:.5f} here, {there:.5f} in llama.cpp")
    assert here <= 1.1 * there

    foreign = without_fucina_keys(tmp_path / "theirs.gguf", tmp_path / "foreign.gguf")
    assert np.array_equal(our_logits(foreign, chunks[:1]), ours[:256])
    assert fucina.load_tokenizer(foreign).encode(STORY) == fucina.load_tokenizer(name).encode(STORY)
    for path in tmp_path.glob("*.gguf"):
        path.unlink()
