"""GGUF files as they are published: in several parts, and with types that no kernel takes."""

import logging
import shutil

import gguf
import numpy as np
import pytest

import fucina
from fucina.errors import FormatError, StorageError
from fucina.llm.artifact import rounding, verify_artifact
from fucina.llm.formats import FORMATS, Q8_0, Format, can_unpack
from fucina.llm.gguf import read_gguf
from tests.llm.checkpoints import tiny_checkpoint
from tests.llm.ggufs import rewrite, split

EVERY_TYPE = [
    Format(kind.name, kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()
]
WIDENED = [each for each in EVERY_TYPE if each.name not in FORMATS and can_unpack(each)]


def logits(path):
    with fucina.load(path, "cpu", threads=1) as model:
        return model.logits([1, 2, 3])


def test_any_part_stands_for_the_whole_model(tiny_gguf, tmp_path):
    parts = split(tiny_gguf, tmp_path, 3)
    assert np.array_equal(logits(parts[1]), logits(tiny_gguf))
    assert verify_artifact(parts[0]).digests
    merged = read_gguf(fucina.compile(parts[2], tmp_path / "merged.gguf"))
    assert merged.paths == [merged.path]
    assert np.array_equal(logits(merged.path), logits(tiny_gguf))


def test_a_change_to_a_later_part_is_noticed(tiny_gguf, tmp_path):
    parts = split(tiny_gguf, tmp_path, 2)
    logits(parts[0])
    parts[1].write_bytes(parts[1].read_bytes()[:-100] + bytes(100))
    with pytest.raises(FormatError, match="does not match its digest"):
        logits(parts[0])


def test_parts_that_do_not_make_a_model(tiny_gguf, tmp_path):
    first, second, third = split(tiny_gguf, tmp_path, 3)
    with pytest.raises(FormatError, match=r"one of 3 parts.* model-00001-of-00003\.gguf"):
        read_gguf(shutil.copy(first, tmp_path / "renamed.gguf"))
    third.write_bytes(third.read_bytes()[:-100])
    with pytest.raises(FormatError, match=r"00003-of-00003\.gguf is cut off"):
        read_gguf(first)
    shutil.copy(second, third)
    with pytest.raises(FormatError, match=r"00003-of-00003\.gguf is not part 3 of 3"):
        read_gguf(first)
    second.unlink()
    with pytest.raises(StorageError, match=r"00002-of-00003\.gguf: No such file"):
        read_gguf(first)


def moderate_blocks(weight_format, count):
    """Draw random blocks, and keep those whose scales happen to give weights of a usual size."""
    shape = (20_000 if weight_format.name == "NVFP4" else 40 * count, weight_format.block_bytes)
    blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    peaks = np.abs(rounding.decode(blocks, weight_format)).max(axis=1)
    return np.resize(blocks[(peaks > 0.02) & (peaks < 2)], (count, weight_format.block_bytes))


@pytest.mark.parametrize("weight_format", WIDENED, ids=str)
def test_widening_moves_no_weight_more_than_is_stated(weight_format):
    blocks = moderate_blocks(weight_format, 50)
    widened = rounding.convert(blocks, weight_format, Q8_0, "")
    before = rounding.decode(blocks, weight_format).reshape(-1, 32)
    moved = np.abs(rounding.decode(widened, Q8_0).reshape(-1, 32) - before)
    assert before.any()
    assert (moved <= 0.0045 * np.abs(before).max(axis=1, keepdims=True) + 4e-6).all()


def test_types_without_kernels_run_with_one_notice(tmp_path, caplog):
    assert {"IQ1_S", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ2_0"} <= {each.name for each in WIDENED}
    tiny_checkpoint("llama", tmp_path, intermediate_size=256)
    plain = fucina.compile(tmp_path, tmp_path / "plain.gguf", quant="Q8_0")
    mixed, unpacked = {}, {}
    for layer, name in enumerate(["IQ3_S", "IQ2_XS"]):
        weight_format = next(each for each in WIDENED if each.name == name)
        blocks, tensor = moderate_blocks(weight_format, 64), f"blk.{layer}.ffn_down.weight"
        mixed[tensor] = ((64, 256), weight_format, blocks)
        unpacked[tensor] = ((64, 256), Q8_0, rounding.convert(blocks, weight_format, Q8_0, ""))
    paths = [
        rewrite(
            plain, tmp_path / f"{index}.gguf", tensors=tensors, keep=lambda k: "fucina" not in k
        )
        for index, tensors in enumerate([mixed, unpacked])
    ]
    with caplog.at_level(logging.WARNING, "fucina"):
        assert np.array_equal(*map(logits, paths))
    (notice,) = caplog.messages
    assert "no kernels for IQ2_XS, IQ3_S" in notice
    assert "34.8 kB in place of 11.8 kB" in notice
