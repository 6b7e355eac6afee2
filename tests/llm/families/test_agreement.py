"""Each family, from its checkpoint through an artifact, gives transformers' logits."""

import numpy as np
import pytest
import torch

import fucina
from fucina.llm.evidence.interpreter import interpret, log_softmax
from fucina.llm.formats import F32
from fucina.llm.gguf import read_gguf
from tests.llm.checkpoints import (
    KINDS,
    VOCABULARY,
    YARN,
    edit_json,
    edit_weights,
    reference_logits,
    tiny_checkpoint,
)
from tests.llm.ggufs import rewrite, without_fucina_keys

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 80).tolist()
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 12}


def compiled(folder):
    return fucina.compile(folder, folder / "model.gguf", "F32")


def distance(path, model):
    ours = log_softmax(interpret(read_gguf(path), TOKENS))
    return np.abs(ours - log_softmax(reference_logits(model, TOKENS))).max()


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        *((kind, {}) for kind in KINDS),
        ("llama", {"rope_parameters": LINEAR}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 1, "head_dim": 10, "vocab_size": 401}),
        ("mistral", {"sliding_window": None}),
        ("gpt2", {"n_inner": 72, "tie_word_embeddings": False}),
        ("granitemoe", {"num_experts_per_tok": 6, "tie_word_embeddings": False}),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 4.0, "attention_factor": 1.3}}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}),
        ("mixtral", {"sliding_window": 12}),
        ("qwen2", WINDOWED | {"max_window_layers": 1, "tie_word_embeddings": True}),
        ("smollm3", WINDOWED | {"no_rope_layers": [0, 1, 0, 1]}),
        ("phi3", {"original_max_position_embeddings": 80, "sliding_window": None}),
        ("phi3", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
        ("gpt_oss", {"rope_parameters": YARN, "layer_types": ["full_attention"] * 2}),
        ("gemma3", {"final_logit_softcapping": None, "tie_word_embeddings": False}),
        ("gemma3", {"num_hidden_layers": 62, "layer_types": None}),
        ("gemma4", {"vocab_size_per_layer_input": 500, "attention_bias": True}),
        ("gemma4", {"attention_k_eq_v": True, "rope_parameters": None}),
        (
            "qwen35",
            {"linear_key_head_dim": 32, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 2},
        ),
        ("qwen35", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_standard_keys_alone_give_the_right_logits(tmp_path, kind, overrides):
    model = tiny_checkpoint(kind, tmp_path, **overrides)
    assert distance(without_fucina_keys(compiled(tmp_path), tmp_path / "bare.gguf"), model) < 2e-3


@pytest.mark.parametrize(
    ("kind", "keys", "tensors"),
    [
        ("llama", {"llama.rope.freq_base": 1100.0}, {}),
        ("llama3", {}, {"rope_freqs.weight": None}),
        ("mistral", {"llama.attention.sliding_window": 13}, {}),
        ("granite", {"granite.attention.scale": 0.38}, {}),
        ("granitemoe", {"granitemoe.expert_used_count": 3}, {}),
        ("qwen2", {"qwen2.rope.scaling.type": "linear"}, {}),
        ("qwen2", {"qwen2.rope.scaling.attn_factor": 0.95}, {}),
        ("smollm3", {"smollm3.attention.rope_pattern": 0}, {}),
        ("phi3", {"phi3.attention.sliding_window": 41}, {}),
        ("phi3", {"phi3.rope.scaling.original_context_length": 80}, {}),
        ("gpt_oss", {"gpt-oss.rope.scaling.yarn_truncate": True}, {}),
        ("gpt_oss", {"gpt-oss.attention.sliding_window": 13}, {}),
        ("gpt_oss", {}, {"blk.1.attn_sinks.weight": ((4,), F32, np.zeros(4, np.float32))}),
        ("gemma3", {"gemma3.rope.freq_base_swa": 220.0}, {}),
        ("gemma3", {"gemma3.rope.scaling.factor": 3.0}, {}),
        ("gemma3", {"gemma3.attention.sliding_window": 13}, {}),
        ("gemma3", {"gemma3.final_logit_softcapping": 4.5}, {}),
        ("gemma4", {}, {"rope_freqs.weight": None}),
        ("gemma4", {"gemma4.attention.sliding_window": 13}, {}),
        ("gemma4", {}, {"blk.2.layer_output_scale.weight": None}),
        ("gemma4moe", {}, {"blk.1.ffn_down_exps.scale": None}),
        ("qwen35", {"qwen35.rope.dimension_count": 32}, {}),
        ("qwen35", {"qwen35.rope.freq_base": 1200.0}, {}),
    ],
    ids=str,
)
def test_the_tiny_models_show_a_wrong_setting(tmp_path, kind, keys, tensors):
    model = tiny_checkpoint(kind, tmp_path)
    assert distance(rewrite(compiled(tmp_path), tmp_path / "off.gguf", keys, tensors), model) > 0.05


@pytest.mark.parametrize(("kind", "rope"), [("llama", LINEAR), ("llama3", None), ("llama", None)])
def test_older_spellings_of_the_config(tmp_path, kind, rope):
    model = tiny_checkpoint(kind, tmp_path, **({"rope_parameters": rope} if rope else {}))
    scaling = dict(model.config.rope_parameters)
    base, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    old = {"rope_theta": base, "rope_scaling": scaling | {"type": kind} if scaling else None}
    new = dict.fromkeys(("rope_parameters", "dtype", "head_dim", "mlp_bias"), ...)
    edit_json(tmp_path / "config.json", torch_dtype="float32", **old, **new)
    assert distance(compiled(tmp_path), model) < 2e-3


def test_experts_under_the_names_that_transformers_has_in_memory(tmp_path):
    model = tiny_checkpoint("granitemoe", tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert distance(compiled(tmp_path), model) < 2e-3


def test_gpt2_as_the_hub_has_it_with_masks_and_no_prefix(tmp_path):
    model = tiny_checkpoint("gpt2", tmp_path)
    model.transformer.save_pretrained(tmp_path)
    edit_weights(tmp_path, {"h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool)})
    edit_weights(tmp_path, {"h.0.attn.masked_bias": torch.tensor(-1e4)})
    assert distance(compiled(tmp_path), model) < 2e-3


@pytest.mark.parametrize("keep_embeddings", [True, False])
def test_a_tied_head_that_was_saved(tmp_path, keep_embeddings):
    model = tiny_checkpoint("granite", tmp_path)
    table = model.lm_head.weight.detach()
    embeddings = table if keep_embeddings else None
    edit_weights(tmp_path, {"lm_head.weight": table, "model.embed_tokens.weight": embeddings})
    assert distance(compiled(tmp_path), model) < 2e-3


def test_keys_as_older_converters_wrote_them(tmp_path):
    model = tiny_checkpoint("llama", tmp_path, rope_parameters=LINEAR)
    absent = ("vocab_size", "attention.key_length", "attention.value_length", "rope.scaling.type")
    keys = dict.fromkeys(f"llama.{name}" for name in (*absent, "rope.scaling.factor")) | {
        "llama.rope.scale_linear": 4.0,
        "llama.expert_count": 0,
        "llama.expert_used_count": 0,
        "llama.tensor_data_layout": "Meta AI original pth",
        "llama.attention.head_count_kv": np.array([2, 2], np.int32),
    }
    assert distance(rewrite(compiled(tmp_path), tmp_path / "old.gguf", keys), model) < 2e-3
