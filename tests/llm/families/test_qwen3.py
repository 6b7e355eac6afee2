"""What is particular to Qwen3: experts saved one by one, and rotary partners in opposite halves."""

import numpy as np
import pytest
import safetensors.torch

import fucina
from fucina.errors import FormatError, FucinaError
from tests.llm.checkpoints import edit_json, edit_weights, reference_logits, tiny_checkpoint
from tests.llm.ggufs import contents
from tests.llm.measures import log_probabilities

EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"


def test_experts_saved_together_give_the_same_tensors(tmp_path):
    model = tiny_checkpoint("qwen3moe", tmp_path)
    assert EXPERT.format(5) in safetensors.torch.load_file(tmp_path / "model.safetensors")
    apart = fucina.compile(tmp_path, tmp_path / "apart.gguf")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert contents(fucina.compile(tmp_path, tmp_path / "together.gguf")) == contents(apart)


@pytest.mark.parametrize(
    ("expert", "message"), [(2, r"experts\.2\.up_proj.* missing"), (5, "shape")]
)
def test_a_missing_expert_is_named(tmp_path, expert, message):
    tiny_checkpoint("qwen3moe", tmp_path)
    edit_weights(tmp_path, {EXPERT.format(expert): None})
    with pytest.raises(FormatError, match=message):
        fucina.compile(tmp_path, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    "change",
    [
        {"norm_topk_prob": False},
        {"norm_topk_prob": None},
        {"norm_topk_prob": ...},
        {"mlp_only_layers": [0]},
        {"decoder_sparse_step": 2},
        {"use_sliding_window": True},
    ],
    ids=str,
)
def test_other_arrangements_are_refused_by_name(tmp_path, change):
    tiny_checkpoint("qwen3moe", tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(FucinaError, match=next(iter(change))):
        fucina.compile(tmp_path, tmp_path / "out.gguf")


def test_biases_are_paired_too_and_no_head_is_cut_between_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("fucina.llm.runtime.deployment._PIECE_WEIGHTS", 1)
    settings = {"head_dim": 48, "num_attention_heads": 10, "attention_bias": True}
    model, tokens = tiny_checkpoint("qwen3", tmp_path, **settings), list(range(40))
    with fucina.load(fucina.compile(tmp_path, tmp_path / "f.gguf", "F32"), "cpu", kv="f32") as ours:
        logits = ours.logits(tokens), reference_logits(model, tokens)
    assert np.abs(np.subtract(*map(log_probabilities, logits))).max() < 2e-3
