from functools import partial

import numpy as np
import pytest

import fucina
from fucina.errors import FormatError, FucinaError, InputError, NumericalError, UnsupportedError
from fucina.llm.artifact import (
    check_tensors,
    inspect_model,
    open_artifact,
    verify_artifact,
)
from fucina.llm.artifact.peek import peek
from fucina.llm.formats import F32, Format
from fucina.llm.gguf import read_gguf
from fucina.llm.sources import load_tokenizer
from tests.llm.ggufs import rewrite, without_fucina_keys


@pytest.fixture
def artifact(checkpoint, tmp_path):
    return fucina.compile(checkpoint, tmp_path / "artifact.gguf")


def flip(source, output, position):
    data = bytearray(source.read_bytes())
    data[position] ^= 1
    output.write_bytes(data)
    return output


def test_one_bit_in_any_tensor_is_found(artifact, output):
    assert verify_artifact(artifact).digests
    for name, tensor in read_gguf(artifact).tensors.items():
        with pytest.raises(FormatError, match=f"model.gguf is damaged.*: the tensor '{name}'"):
            verify_artifact(flip(artifact, output, tensor.offset + tensor.nbytes - 1))


def test_one_bit_anywhere_in_the_header_is_found(artifact, output):
    end = read_gguf(artifact).tensors["token_embd.weight"].offset - 32  # less the padding
    for position in range(8, end, 97):
        with pytest.raises(FucinaError):
            verify_artifact(flip(artifact, output, position))


def test_tensors_are_checked_whatever_was_edited_in_the_header(artifact, output):
    edited = read_gguf(rewrite(artifact, artifact, {"tokenizer.chat_template": "{{ messages }}"}))
    check_tensors(edited)
    with pytest.raises(FormatError, match="was edited: its header"):
        verify_artifact(artifact)
    with pytest.raises(FormatError, match=r"'output\.weight' does not match"):
        check_tensors(read_gguf(flip(artifact, output, edited.tensors["output.weight"].offset)))


def test_a_damaged_format_is_not_taken_for_another_tools_work(artifact, output):
    # In a vector's entry, its name is followed by its rank, its length, and then its type.
    name = b"output_norm.weight"
    flip(artifact, output, artifact.read_bytes().rindex(name) + len(name) + 4 + 8)
    assert read_gguf(output).tensors["output_norm.weight"].format.name == "F16"
    with pytest.raises(FormatError, match=r"'output_norm\.weight' does not match"):
        check_tensors(read_gguf(output))
    with pytest.raises(FormatError, match="its header"):
        verify_artifact(flip(artifact, output, artifact.read_bytes().index(b"Q8_0") + 3))


def test_a_foreign_file_is_checked_as_far_as_it_can_be(artifact, output):
    result = verify_artifact(without_fucina_keys(artifact, output))
    assert not result.digests
    assert "no digests" in result.summary
    broken = {"output_norm.weight": ((64,), F32, np.full(64, np.nan, np.float32))}
    with pytest.raises(NumericalError, match=r"'output_norm\.weight' holds NaN"):
        verify_artifact(rewrite(output, output, tensors=broken))


def test_part_of_a_record_is_not_taken_for_none(artifact, output):
    with pytest.raises(FormatError, match=r"'fucina\.artifact\.tensor\.digests' is missing"):
        verify_artifact(rewrite(artifact, output, {"fucina.artifact.tensor.digests": None}))


def test_a_newer_artifact_is_refused_by_its_version(artifact, output):
    rewrite(artifact, output, {"fucina.artifact.version": 2, "llama.new_setting": 1})
    compile_it = partial(fucina.compile, output=artifact)
    for use in (verify_artifact, open_artifact, compile_it, load_tokenizer, peek):
        with pytest.raises(UnsupportedError, match=r"version 2.* Upgrade"):
            use(output)
    assert "version 2" in inspect_model(output).problem


def test_a_file_that_cannot_run_still_shows_its_tensors_and_tokenizer(artifact, output):
    head = ((384, 64), Format("Q8_1", 9, 32, 40), np.zeros((384, 80), np.uint8))
    report = inspect_model(rewrite(artifact, output, tensors={"output.weight": head}))
    assert report.tensors[-1].format == "Q8_1"
    assert "'output.weight' is stored as Q8_1" in report.problem
    assert load_tokenizer(output).encode("<|im_end|>") == [2]
    with pytest.raises(UnsupportedError, match=r"model\.gguf: the tensor 'output\.weight'"):
        verify_artifact(output)


def test_a_checkpoint_is_not_an_artifact(checkpoint):
    with pytest.raises(InputError, match=r"Give a \.gguf file"):
        verify_artifact(checkpoint)
