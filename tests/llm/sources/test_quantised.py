"""Checkpoints in FP8 and MXFP4, against PyTorch's and transformers' readings of them."""

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fucina
from fucina.errors import FormatError, UnsupportedError
from fucina.llm.evidence.interpreter import interpret
from fucina.llm.gguf import read_gguf
from fucina.llm.sources import Folder, open_source
from fucina.llm.sources.quantised import join_scales
from fucina.llm.sources.shards import Shard
from tests.llm.checkpoints import edit_json, reference_logits, tiny_checkpoint
from tests.llm.ggufs import weights

BLOCK = [24, 48]  # Neither divides every matrix.
GROUPS = {"group_0": {"weights": {"block_structure": BLOCK}}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
SCHEMES = {
    "tensor": ({"quant_method": "fp8"}, "_scale", torch.float32),
    "channel": (COMPRESSED, "_scale", torch.bfloat16),
    "block": ({"quant_method": "fp8", "weight_block_size": BLOCK}, "_scale_inv", torch.float32),
    "block of compressed-tensors": (COMPRESSED | {"config_groups": GROUPS}, "_scale", torch.half),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def in_fp8(weight, scheme):
    """Return codes, their scales, and the values that both stand for."""
    *outer, rows, columns = weight.shape
    height, width = {"tensor": (rows, columns), "channel": (1, columns)}.get(scheme, BLOCK)
    shape = (*outer, -(-rows // height), -(-columns // width))
    scales = (0.01 + torch.rand(shape) / 50).to(SCHEMES[scheme][2])
    spread = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)
    spread = spread[..., :rows, :columns]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales.squeeze() if scheme == "tensor" else scales, codes.float() * spread


def quantise(folder, scheme, plain=None):
    """Rewrite a checkpoint in FP8, and the one in `plain` with the values of that."""
    settings, suffix, _ = SCHEMES[scheme]
    stored = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    values = dict(stored)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored[name], stored[name + suffix], values[name] = in_fp8(stored[name], scheme)
        stored[name.replace(".weight", ".input_scale")] = torch.ones(())
    stored["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    if plain:
        safetensors.torch.save_file(values, plain / "model.safetensors")
    return stored


def joined(tmp_path, tensors, settings):
    safetensors.torch.save_file(tensors, tmp_path / "shard")
    return join_scales(Shard(tmp_path / "shard").tensors(), settings, "The model")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_fp8_checkpoint_compiles_to_its_values(tmp_path, scheme):
    folders = [tmp_path / "fp8", tmp_path / "plain"]
    for folder in folders:
        tiny_checkpoint("qwen3moe", folder)
    quantise(folders[0], scheme, folders[1])
    ours, plain = (read_gguf(fucina.compile(f, f / "out.gguf", "F32")) for f in folders)
    assert ours.tensors.keys() == plain.tensors.keys()
    for name in plain.tensors:
        assert np.array_equal(weights(ours, name), weights(plain, name))


@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
def test_experts_in_one_fp8_tensor(tmp_path, scheme):
    codes, scales, values = in_fp8(torch.randn(3, 50, 100), scheme)
    found = joined(tmp_path, {"up": codes, "up_scale_inv": scales}, SCHEMES[scheme][0])
    assert list(found) == ["up"]
    assert np.array_equal(found["up"].read(40, 70).view("f4"), values.reshape(150, 100)[40:110])


def test_fp8_checkpoints_that_cannot_be_read(tmp_path):
    tiny_checkpoint("llama", tmp_path)
    stored = quantise(tmp_path, "block")
    for settings, error, message in [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, FormatError, "do not fit"),
        ({"quant_method": "fp8", "weight_block_size": [0, "x"]}, FormatError, "do not fit"),
        ({"bits": 4}, UnsupportedError, "already quantised"),
        ({"quant_method": "awq"}, UnsupportedError, "'awq'.* plain FP8 and MXFP4"),
        (COMPRESSED | {"transform_config": {"u": 1}}, UnsupportedError, "already quantised"),
        (COMPRESSED | {"format": "pack-quantized"}, UnsupportedError, "already quantised"),
    ]:
        edit_json(tmp_path / "config.json", quantization_config=settings)
        with pytest.raises(error, match=message):
            open_source(Folder(tmp_path))
    edit_json(tmp_path / "config.json", quantization_config=..., quantization={"bits": 4})
    with pytest.raises(UnsupportedError, match="'quantization': its weights are already quantised"):
        open_source(Folder(tmp_path))
    del stored["model.layers.1.mlp.up_proj.weight_scale_inv"]
    with pytest.raises(FormatError, match=r"1\.mlp\.up_proj\.weight', but not its scales"):
        joined(tmp_path, stored, SCHEMES["block"][0])


def test_mxfp4_blocks_keep_their_values(tmp_path):
    codes = torch.randint(0, 256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, (3, 10, 2), dtype=torch.uint8)
    settings = {"quant_method": "mxfp4"}
    tensor = joined(tmp_path, {"up_blocks": codes, "up_scales": scales}, settings)["up"]
    expected = convert_moe_packed_tensors(codes, scales, dtype=torch.float32).transpose(1, 2)
    values = gguf.dequantize(tensor.read(7, 20), gguf.GGMLQuantizationType.MXFP4)
    assert (tensor.shape, tensor.format.name) == ((3, 10, 64), "MXFP4")
    assert np.array_equal(values, expected.reshape(30, 64)[7:27])
    with pytest.raises(FormatError, match="are not MXFP4"):
        joined(tmp_path, {"up_blocks": codes, "up_scales": scales[1:]}, settings)


def test_mxfp4_experts_pass_into_the_artifact_unchanged(tmp_path):
    model = tiny_checkpoint("gpt_oss", tmp_path)
    stored = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    for name in [name for name in stored if name.endswith("_proj") and ".experts." in name]:
        experts, columns, rows = stored.pop(name).shape
        codes = torch.randint(0, 256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        values = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
        model.get_parameter(name).data = values
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    edit_json(tmp_path / "config.json", quantization_config=settings, initial_context_length=4096)

    exact = read_gguf(fucina.compile(tmp_path, tmp_path / "exact.gguf", "F32"))
    logits = interpret(exact, [5, 6, 7, 8])
    np.testing.assert_allclose(logits, reference_logits(model, [5, 6, 7, 8]), atol=1e-3)
    for quant in (None, "Q4_K_M"):
        file = read_gguf(fucina.compile(tmp_path, tmp_path / "packed.gguf", quant))
        kept = [name for name, tensor in file.tensors.items() if tensor.format.name == "MXFP4"]
        assert kept == [name for name in file.tensors if name.endswith("_exps.weight")] != []
        assert all(np.array_equal(weights(file, name), weights(exact, name)) for name in kept)
        assert file.tensors["blk.1.ffn_up_exps.bias"].format.name == "F32"
