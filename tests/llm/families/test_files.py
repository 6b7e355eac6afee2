"""The forms in which the families' checkpoints and GGUF files come."""

import codecs
import json
import logging

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import fucina
from fucina.llm.formats import F32
from fucina.llm.gguf import read_gguf
from tests.llm.checkpoints import (
    edit_json,
    edit_weights,
    reference_logits,
    save_random,
    tiny_checkpoint,
    tiny_config,
)
from tests.llm.families.test_agreement import TOKENS, compiled, distance
from tests.llm.ggufs import contents, rewrite, stored_rows
from tests.llm.measures import log_probabilities

_EYE = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_EYE = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
}
MULTIMODAL = {
    "gemma3": ("gemma3", _EYE | {"image_size": 32, "patch_size": 16}),
    "gemma4": (
        "gemma4",
        _EYE | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "qwen35": ("qwen3_5", _QWEN_EYE),
    "qwen35moe": ("qwen3_5_moe", _QWEN_EYE),
}


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, caplog, kind, original_names):
    (model_type, vision), text = MULTIMODAL[kind], tiny_config(kind)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=text.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    save_random(model, tmp_path).save_pretrained(tmp_path, save_original_format=original_names)
    if kind.startswith("qwen"):
        edit_weights(tmp_path, {"mtp.fc.weight": torch.ones(64, 128)})
    with caplog.at_level(logging.INFO, "fucina"):
        assert distance(compiled(tmp_path), model) < 2e-3
    assert "Only the text model" in caplog.text


def test_gemma4_without_encoders(tmp_path):
    settings = tiny_config("gemma4").to_dict()
    for name in ("model_type", "hidden_size_per_layer_input", "vocab_size_per_layer_input"):
        del settings[name]
    config = transformers.AutoConfig.for_model("gemma4_unified_text", **settings)
    model = save_random(transformers.AutoModelForCausalLM.from_config(config), tmp_path)
    assert distance(compiled(tmp_path), model) < 2e-3


@pytest.mark.parametrize("kind", ["mixtral", "gemma4moe", "qwen35moe"])
def test_names_as_transformers_has_them_in_memory(tmp_path, kind):
    model = tiny_checkpoint(kind, tmp_path, tie_word_embeddings=False)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert distance(compiled(tmp_path), model) < 2e-3


@pytest.mark.parametrize("kind", ["gemma3", "gpt_oss", "qwen35"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
def test_weights_of_16_bits_are_transformed_in_float32(tmp_path, monkeypatch, kind, stored):
    monkeypatch.setattr("fucina.llm.artifact.stream._CHUNK_WEIGHTS", 64 * 50)
    model = tiny_checkpoint(kind, tmp_path, stored)
    assert distance(compiled(tmp_path), model) < 2e-3


def flat_rope(saved):
    scaling = dict(saved["rope_parameters"])
    outer = {
        name: scaling.pop(name)
        for name in ("rope_theta", "partial_rotary_factor")
        if name in scaling
    }
    scaling["type"] = scaling.pop("rope_type").replace("longrope", "su")
    return outer | {"rope_scaling": scaling, "rope_parameters": ...}


OLDER = {
    "qwen2": flat_rope,
    "phi3": flat_rope,
    "gpt_oss": lambda saved: flat_rope(saved) | {"layer_types": ..., "swiglu_alpha": ...},
    "smollm3": lambda saved: {"rope_theta": 1000.0, "rope_parameters": ..., "no_rope_layers": ...},
    "gemma3": lambda saved: {
        "rope_parameters": ...,
        "layer_types": ...,
        "rope_theta": 1000.0,
        "rope_local_base_freq": 200.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        "sliding_window_pattern": 3,
    },
    "gemma4moe": lambda saved: {
        "per_layer_config": ...,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
    },
    "qwen35": lambda saved: {"layer_types": ..., "full_attention_interval": 2},
}


@pytest.mark.parametrize("kind", OLDER)
def test_older_spellings_saved_with_a_bom_and_crlf(tmp_path, kind):
    model, path = tiny_checkpoint(kind, tmp_path), tmp_path / "config.json"
    edit_json(path, **OLDER[kind](json.loads(path.read_text())), dtype=..., torch_dtype="float32")
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    path.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert distance(compiled(tmp_path), model) < 2e-3


def joined(file, block, whole, *parts):
    """Return the changes that put matrices one below the other, within each expert."""
    names = [f"blk.{block}.{part}.weight" for part in parts]
    rows = [stored_rows(file, name).reshape(*file.tensors[name].shape[:-1], -1) for name in names]
    rows = np.concatenate(rows, axis=-2)
    shape = (*rows.shape[:-1], file.tensors[names[0]].shape[-1])
    return dict.fromkeys(names) | {f"blk.{block}.{whole}.weight": (shape, F32, rows)}


def test_joined_matrices_and_a_drafting_block_as_llama_cpp_writes_them(tmp_path):
    model = tiny_checkpoint("qwen35moe", tmp_path)
    file = read_gguf(compiled(tmp_path))
    gate = "blk.0.ffn_gate_inp_shexp.weight"
    tensors = (
        joined(file, 0, "attn_qkv_gate", "attn_qkv", "attn_gate")
        | joined(file, 0, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        | joined(file, 1, "attn_qkv", "attn_q", "attn_k", "attn_v")
        | joined(file, 2, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
        | {gate: ((1, 64), F32, stored_rows(file, gate))}
        | {"blk.3.nextn.enorm.weight": ((64,), F32, np.ones(64, np.float32))}
    )
    keys = {
        "block_count": 4,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": None,
        "feed_forward_length": None,
    }
    keys = {f"qwen35moe.{key}": value for key, value in keys.items()}
    path = rewrite(
        file.path,
        tmp_path / "theirs.gguf",
        keys,
        tensors,
        lambda key: not key.startswith("fucina."),
    )
    with fucina.load(path, "cpu", kv="f32", threads=1) as ours:
        logits = ours.logits(TOKENS[:60]), reference_logits(model, TOKENS[:60])
    assert np.abs(np.subtract(*map(log_probabilities, logits))).max() < 2e-3


def test_keys_of_layers_that_share_another_layers_are_left_out(tmp_path):
    tiny_checkpoint("gemma4", tmp_path)
    plain = fucina.compile(tmp_path, tmp_path / "plain.gguf")
    idle = {"k_proj": torch.ones(64, 64), "v_proj": torch.ones(64, 64), "k_norm": torch.ones(32)}
    edit_weights(tmp_path, {f"model.layers.3.self_attn.{n}.weight": t for n, t in idle.items()})
    assert contents(fucina.compile(tmp_path, tmp_path / "more.gguf")) == contents(plain)


@pytest.mark.parametrize(
    ("kind", "overrides", "absent"),
    [
        ("gpt_oss", {}, ["attention.sliding_window_pattern", "rope.scaling.yarn_truncate"]),
        ("smollm3", {}, ["attention.rope_pattern"]),
        ("phi3", {}, ["rope.scaling.type", "attention.key_length", "attention.value_length"]),
        (
            "gemma3",
            {"layer_types": None, "num_hidden_layers": 7},
            ["attention.sliding_window_pattern"],
        ),
    ],
    ids=["gpt_oss", "smollm3", "phi3", "gemma3"],
)
def test_files_that_leave_the_usual_settings_unsaid(tmp_path, kind, overrides, absent):
    model = tiny_checkpoint(kind, tmp_path, **overrides)
    file = read_gguf(compiled(tmp_path))
    keys = dict.fromkeys(f"{file.metadata['general.architecture']}.{key}" for key in absent)
    assert keys.keys() <= file.metadata.keys()
    assert distance(rewrite(file.path, tmp_path / "older.gguf", keys), model) < 2e-3
