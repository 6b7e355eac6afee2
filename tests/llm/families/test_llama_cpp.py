"""llama.cpp gives transformers' logits from each family's artifact, save for listed departures."""

import numpy as np
import pytest

import fucina
from tests.llm.checkpoints import (
    KINDS,
    VOCABULARY,
    YARN,
    reference_logits,
    tiny_checkpoint,
    tiny_tokenizer,
)
from tests.llm.ggufs import without_fucina_keys
from tests.llm.measures import mean_kl

pytestmark = pytest.mark.slow
llama_cpp = pytest.importorskip("llama_cpp", reason="needs llama-cpp-python")

TEXT = "In 1889 the smiths of Paris raised a tower of iron, and it's still there.\nCafé 猫! " * 2
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 100).tolist()
WINDOWED = {"use_sliding_window": True, "sliding_window": 12}
# For each kind whose usual settings llama.cpp does not follow, the nearest that it does.
WITHIN_REACH = {
    "mistral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "gpt_oss": {"rope_parameters": YARN | {"truncate": True}},
}


def divergence(folder, kind, overrides):
    model = tiny_checkpoint(kind, folder, **overrides)
    path = without_fucina_keys(fucina.compile(folder, folder / "f.gguf", "F32"), folder / "b.gguf")
    # With rounded keys and values, a near tie may go to another expert.
    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    engine = llama_cpp.Llama(
        str(path),
        n_ctx=256,
        n_threads=1,
        n_threads_batch=1,
        **exact,
        logits_all=True,
        verbose=False,
    )
    ids = tiny_tokenizer().encode(TEXT, add_special_tokens=False)
    assert engine.tokenize(TEXT.encode(), add_bos=False) == ids
    engine.eval(TOKENS)
    return mean_kl(reference_logits(model, TOKENS), engine.scores[: len(TOKENS)])


@pytest.mark.parametrize("kind", KINDS)
def test_it_agrees_from_our_artifact(tmp_path, kind):
    assert divergence(tmp_path, kind, WITHIN_REACH.get(kind, {})) < 1e-6


def test_it_agrees_below_the_threshold_of_long_rope(tmp_path):
    # Its contexts are multiples of 256.
    lengths = {"original_max_position_embeddings": 256, "max_position_embeddings": 1024}
    assert divergence(tmp_path, "phi3", WITHIN_REACH["phi3"] | lengths) < 1e-6


def test_it_agrees_on_an_attention_factor_for_yarn(tmp_path):
    assert (
        divergence(tmp_path, "qwen2", {"rope_parameters": YARN | {"attention_factor": 1.4}}) < 1e-6
    )


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        *((kind, {}) for kind in WITHIN_REACH),
        ("mixtral", {"sliding_window": 12}),
        ("qwen2", WINDOWED | {"max_window_layers": 1}),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 2.0}}),
        ("smollm3", WINDOWED),
        ("smollm3", {"no_rope_layer_interval": 2}),
    ],
    ids=str,
)
def test_the_departures_that_the_docs_list_are_real(tmp_path, kind, overrides):
    assert divergence(tmp_path, kind, overrides) > 1e-3
