"""llama.cpp runs our artifacts and we accept its files, so both follow one set of conventions."""

import os

import numpy as np
import pytest
import torch
import transformers

import fucina
from fucina.llm.artifact import (
    inspect_model,
    open_artifact,
    presets,
    verify_artifact,
)
from fucina.llm.gguf import read_gguf
from tests.llm.checkpoints import reference_logits, tiny_checkpoint, tiny_tokenizer
from tests.llm.ggufs import stored_rows
from tests.llm.measures import mean_kl

llama_cpp = pytest.importorskip("llama_cpp", reason="needs llama-cpp-python")

ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1}
TEXT = "In 1889 the smiths of Paris raised a tower of iron, and it's still there.\nCafé 猫! " * 2


def assert_agrees(path, model, tokenizer):
    token_ids = tokenizer.encode(TEXT, add_special_tokens=False)
    engine = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False)
    assert engine.tokenize(TEXT.encode(), add_bos=False) == token_ids
    engine.eval(token_ids)
    assert mean_kl(reference_logits(model, token_ids), engine.scores[: len(token_ids)]) < 1e-3


def quantise(source, output, preset):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{preset}")
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(output), options) == 0
    return output


@pytest.mark.parametrize("kind", ["llama", "gpt2", "granitemoe"])
def test_it_agrees_with_transformers_from_our_artifact(tmp_path, output, kind):
    model = tiny_checkpoint(kind, tmp_path)
    assert_agrees(fucina.compile(tmp_path, output, "F16"), model, tiny_tokenizer())


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "distilbert/distilgpt2",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
def test_it_agrees_on_real_models(output, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_agrees(fucina.compile(name, output, "F16"), model, tokenizer)


@pytest.mark.parametrize("preset", ["Q8_0", "Q4_0"])
def test_its_quantiser_gives_our_bits(tmp_path, output, preset):
    tiny_checkpoint("granitemoe", tmp_path)
    source = fucina.compile(tmp_path, tmp_path / "f32.gguf", "F32")
    ours = read_gguf(fucina.compile(tmp_path, output, preset))
    theirs = read_gguf(quantise(source, tmp_path / "theirs.gguf", preset))
    for name in ours.tensors:
        assert np.array_equal(stored_rows(ours, name), stored_rows(theirs, name)), name


@pytest.mark.parametrize("preset", ["Q4_1", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_its_files_open_and_our_copied_record_is_not_held_against_them(tmp_path, output, preset):
    tiny_checkpoint("llama3", tmp_path, hidden_size=256)
    quantise(fucina.compile(tmp_path, tmp_path / "f16.gguf", "F16"), output, preset)
    assert open_artifact(output, preset).path == output
    assert "another tool" in verify_artifact(output).summary
    assert not any(tensor.reason for tensor in inspect_model(output).tensors)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [n for n in presets.WRITABLE if "Q" in n and n != "Q2_K_S"])
def test_it_runs_our_presets_which_are_no_larger_than_its_own(tmp_path, output, preset):
    """It makes Q2_K_S only with an importance matrix."""
    model = tiny_checkpoint("llama", tmp_path, hidden_size=256, num_hidden_layers=8)
    source = fucina.compile(tmp_path, tmp_path / "f16.gguf", "F16")
    files = fucina.compile(tmp_path, output, preset), quantise(source, tmp_path / "its", preset)
    token_ids = tiny_tokenizer().encode(TEXT)
    divergences, sizes = [], []
    for path in files:
        engine = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **ONE_THREAD)
        engine.eval(token_ids)
        logits = engine.scores[: len(token_ids)]
        divergences.append(mean_kl(reference_logits(model, token_ids), logits))
        tensors = read_gguf(path).tensors
        sizes.append(sum(tensors[name].nbytes for name in tensors if name != "output.weight"))
    assert sizes[0] <= sizes[1]
    assert divergences[0] < 1.3 * divergences[1]
