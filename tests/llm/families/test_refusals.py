"""What would change the mathematics is refused by name, and what would not is let through."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fucina
from fucina.errors import FormatError, FucinaError, UnsupportedError
from fucina.llm.families import build_graph, convert_checkpoint
from fucina.llm.formats import F32, Format
from fucina.llm.gguf import TensorInfo, read_gguf
from fucina.llm.sources import locate, open_source
from fucina.llm.sources.shards import Shard
from tests.llm.checkpoints import KINDS, VOCABULARY, edit_weights, tiny_checkpoint


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind in KINDS:
        tiny_checkpoint(kind, root / kind)
        fucina.compile(root / kind, root / f"{kind}.gguf", "F32")
    return root


def graph_from_config(folder, changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    tensors = Shard(folder / "model.safetensors").tensors()
    return build_graph(*convert_checkpoint(config, tensors, "config.json"))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba'.*supports .*'gpt2', .*'mistral'"),
        ("llama", {"hidden_act": "relu"}, "'hidden_act' is 'relu'.*supports 'silu'"),
        ("llama", {"rope_scaling": {"type": "ntk"}}, "'ntk'.*'linear', 'llama3', 'yarn'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ("llama", {"rope_parameters": {"mscale": 2}}, "'rope_parameters.mscale'"),
        ("llama", {"partial_rotary_factor": 0.5}, "'partial_rotary_factor' is 0.5"),
        ("llama", {"rope_interleaved": True}, "'rope_interleaved'"),
        ("llama", {"attn_logit_softcapping": 50.0}, "'attn_logit_softcapping'"),
        ("llama", {"is_causal": False}, "'is_causal' is False"),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}, "'layer_types'"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "'layer_types'"),
        ("llama", {"sliding_window": 8}, "'sliding_window'"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own"),
        ("gpt2", {"activation_function": "gelu"}, "'gelu'.*supports 'gelu_new'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "'scale_attn_by_inverse_layer_idx'"),
        ("gpt2", {"scale_attn_weights": False}, "'scale_attn_weights'"),
        ("gpt2", {"add_cross_attention": True}, "'add_cross_attention'"),
        ("granitemoe", {"shared_intermediate_size": 64}, "'shared_intermediate_size'"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "'dual_chunk_attention"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "'layer_types'"),
        ("phi3", {"rope_scaling": {"type": "linear"}}, "'linear'.*supports 'default', 'longrope'"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "'swiglu_limit' is 5.0.*supports 7.0"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "'attn_logit_softcapping'"),
        ("gemma3", {"use_bidirectional_attention": True}, "'use_bidirectional_attention'"),
        ("gemma3", {"layer_types": ["chunked"] * 3}, "'chunked'.*'full_attention', 'sliding_"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"factor": 2}}}, "attention.factor"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "'all'.*supports False, 'vision'"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 16}}}, "'per_layer_config'"),
        ("gemma4", {"per_layer_config": {"2": {"sliding_window": 3}}}, "2.sliding_window'"),
        ("qwen35", {"attn_output_gate": False}, "'attn_output_gate' is False"),
        ("qwen35moe", {"mlp_only_layers": [0]}, "'mlp_only_layers'"),
    ],
    ids=str,
)
def test_unsupported_config_fields(models, kind, changes, message):
    with pytest.raises(UnsupportedError, match=message):
        graph_from_config(models / kind, changes)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"model_type": None}, "'model_type' is missing"),
        ("llama", {"num_attention_heads": 0}, "'num_attention_heads' is 0"),
        ("llama", {"num_hidden_layers": 10**12}, "'num_hidden_layers'.* 1 to 1,024"),
        ("llama", {"hidden_size": -64}, "'hidden_size' is -64"),
        ("llama", {"hidden_size": "64"}, "'hidden_size' is '64'"),
        ("llama", {"rms_norm_eps": float("nan")}, "'rms_norm_eps' is nan"),
        ("llama", {"num_key_value_heads": 3}, "4 query heads do not divide among 3"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor 'blk.2.attn_norm.weight'"),
        ("llama", {"intermediate_size": 128}, r"gate_proj.weight' .* \[160, 64\].* \[128, 64\]"),
        ("llama", {"attention_bias": True}, "'attention_bias' is true, but .* no bias"),
        ("granite", {"tie_word_embeddings": False}, "no lm_head"),
        ("granite", {"logits_scaling": 0}, "'logits_scaling' is 0"),
        ("mistral", {"sliding_window": 0}, "'sliding_window' is 0"),
        ("gpt2", {"n_head": 5}, "'n_head' is 5"),
        ("granitemoe", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "short_factor.* list of 8"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "'no_rope_layers'.* each of 4 layers"),
        ("gemma3", {"layer_types": ["full_attention"]}, "a list of 3 types"),
        ("gemma4", {"num_kv_shared_layers": 3, "use_double_wide_mlp": False}, "shared_kv_layers"),
        ("gemma4moe", {"attention_k_eq_v": False}, "'attention_k_eq_v' is false.* layer 2"),
        ("qwen35", {"linear_num_value_heads": 5}, "a multiple of the 2 key heads"),
        ("qwen35", {"linear_num_value_heads": 4}, r"in_proj_qkv.weight' .* \[160, 64\]"),
        ("qwen35", {"rope_parameters": {"partial_rotary_factor": 0.1}}, "whole pairs"),
    ],
    ids=str,
)
def test_impossible_config_fields(models, kind, changes, message):
    with pytest.raises(FormatError, match=message):
        graph_from_config(models / kind, changes)


def test_notes_that_tools_leave_in_a_config_are_let_through(models):
    notes = {
        "_attn_implementation_autoset": True,
        "attention_dropout": 0.1,
        "output_hidden_states": True,
        "pretraining_tp": 2,
        "transformers.js_config": {"dtype": "q4"},
        "unsloth_fixed": True,
        "rope_interleaved": False,
        "layer_types": ["full_attention"] * 2,
        "sliding_window": 4096,
        "use_sliding_window": False,
    }
    folder = models / "llama"
    assert graph_from_config(folder, notes).weights == graph_from_config(folder, {}).weights


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("score.weight", torch.ones(2, 64), "'score.weight'.* It knows embed_tokens"),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(16), "q_norm"),
        ("model.layers.7.mlp.up_proj.weight", torch.ones(160, 64), "layers.7.* no part of"),
        ("model.norm.bias", torch.ones(64), "'model.norm.bias', which is no part of"),
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "'model.norm.weight' .* as I8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_checkpoint_tensors(models, tmp_path, name, tensor, message):
    folder = shutil.copytree(models / "llama", tmp_path / "model")
    edit_weights(folder, {name: tensor})
    with pytest.raises(UnsupportedError, match=message):
        open_source(locate(folder))


def test_qwen35_as_mlx_saves_it_is_not_misread(models, tmp_path):
    folder = shutil.copytree(models / "qwen35", tmp_path / "model")
    edit_weights(folder, {"model.layers.0.linear_attn.conv1d.weight": torch.ones(160, 4, 1)})
    with pytest.raises(UnsupportedError, match=r"conv1d.weight' .* \[160, 4, 1\], as MLX"):
        open_source(locate(folder))


@pytest.mark.parametrize("kind", KINDS)
def test_no_tensor_is_lost_or_missed_unnoticed(models, kind):
    config = json.loads((models / kind / "config.json").read_text())
    tensors = Shard(models / kind / "model.safetensors").tensors()
    for name, tensor in tensors.items():
        stranger = name.replace(".", ".odd.", 1)
        longer = replace(tensor, shape=(*tensor.shape[:-1], tensor.shape[-1] + 2))
        changes = [tensors | {stranger: replace(tensor, origin=stranger)}, tensors | {name: longer}]
        # Without these, transformers too adds zero or multiplies by one.
        if not re.search(r"c_\w+\.bias|layer_scalar|per_expert_scale", name):
            changes.append({key: value for key, value in tensors.items() if key != name})
        for changed in changes:
            with pytest.raises(FucinaError):
                build_graph(*convert_checkpoint(config, changed, "config.json"))


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("llama", {"general.architecture": "bert"}, "'bert'.*supports .*'llama'"),
        ("llama", {"general.type": "adapter"}, "'adapter'"),
        ("llama", {"llama.rope.scaling.type": "ntk"}, "'llama.rope.scaling.type' is 'ntk'"),
        ("llama", {"llama.rope.dimension_count": 8}, "'llama.rope.dimension_count' is 8"),
        ("llama", {"llama.final_logit_softcapping": 30.0}, "'llama.final_logit_softcapping'"),
        ("llama", {"llama.attention.causal": False}, "'llama.attention.causal'"),
        ("llama", {"llama.expert_used_count": 2}, "'llama.expert_used_count' is 2"),
        ("llama", {"llama.block_count": 2**32 - 1}, "'llama.block_count'"),
        ("llama", {"llama.attention.head_count": np.array([4, 2])}, r"is \[4, 2\]"),
        ("llama", {"llama.vocab_size": 400}, "the number of tokens, 384"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "finetuned"),
    ],
    ids=str,
)
def test_gguf_keys(models, kind, keys, message):
    file = read_gguf(models / f"{kind}.gguf")
    with pytest.raises(FucinaError, match=message):
        build_graph(file.metadata | keys, file.tensors)


@pytest.mark.parametrize(
    ("name", "shape", "format", "message"),
    [
        ("blk.0.attn_q_norm.weight", (16,), F32, "no part of a llama model"),
        ("output_norm.weight", (65,), F32, r"shape \[65\]"),
        ("output.weight", (384, 64), Format("Q8_1", 9, 32, 40), "Q8_1.* runs F32, F16"),
    ],
)
def test_gguf_tensors(models, name, shape, format, message):
    file = read_gguf(models / "llama.gguf")
    with pytest.raises(FucinaError, match=f"'{name}'.*{message}"):
        build_graph(file.metadata, file.tensors | {name: TensorInfo(name, shape, format, 0, 0)})


ODD_VALUES = st.sampled_from(
    [None, True, False, 0, -1, 3, 2.5, 10**400, 1e300, float("inf"), "", "x", [], [1], {"a": {}}]
)


@settings(max_examples=40)
@given(kind=st.sampled_from(KINDS), value=ODD_VALUES)
def test_any_value_in_any_field_gives_a_graph_or_a_clear_error(models, kind, value):
    fields = json.loads((models / kind / "config.json").read_text())
    file = read_gguf(models / f"{kind}.gguf")
    keys = [key for key in file.metadata if not key.startswith("fucina.")]
    stored = np.array(value) if isinstance(value, list) else value
    attempts = [(graph_from_config, models / kind, {name: value}) for name in fields]
    attempts += [(build_graph, file.metadata | {key: stored}, file.tensors) for key in keys]
    for build, *arguments in attempts:
        try:
            graph = build(*arguments)
        except FucinaError:
            continue
        assert graph.vocabulary == VOCABULARY
