import hashlib
import logging
import shutil
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fucina
from fucina.errors import CapacityError, InputError, NumericalError, UnsupportedError
from fucina.llm.artifact import (
    inspect_model,
    preview_artifact,
    stream,
    verify_artifact,
)
from fucina.llm.gguf import read_gguf
from tests.llm.checkpoints import edit_json, edit_weights, tiny_checkpoint
from tests.llm.ggufs import contents, weights

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def formats(path):
    return {name: tensor.format.name for name, tensor in read_gguf(path).tensors.items()}


def start_compile(checkpoint, output, prelude=""):
    script = (
        f"import sys, fucina\nfrom fucina.llm.artifact import rounding\n{prelude}\n"
        "fucina.compile(*sys.argv[1:])"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script, checkpoint, output], **pipes)


def test_the_default_is_q8_0_and_says_so(checkpoint, output, caplog):
    with caplog.at_level(logging.INFO, "fucina"):
        assert fucina.compile(checkpoint, output) == output
    assert "Q8_0 by default" in caplog.text
    assert set(formats(output).values()) == {"Q8_0", "F32"}


@pytest.mark.parametrize(
    ("kind", "overrides", "expected"),
    [
        ("llama", {}, {"token_embd": "Q4_0", "output": "Q8_0", "blk.0.attn_norm": "F32"}),
        ("llama", {"intermediate_size": 72}, {"blk.0.ffn_up": "Q4_0", "blk.0.ffn_down": "F16"}),
        ("gpt2", {}, {"token_embd": "Q8_0", "position_embd": "F32", "blk.0.attn_qkv": "Q4_0"}),
        ("granitemoe", {}, {"blk.1.ffn_gate_inp": "F32", "blk.1.ffn_down_exps": "Q4_0"}),
    ],
    ids=str,
)
def test_the_plan_is_previewed_followed_and_recorded(tmp_path, output, kind, overrides, expected):
    tiny_checkpoint(kind, tmp_path / kind, **overrides)
    preview = preview_artifact(tmp_path / kind, "q4_0")
    fucina.compile(tmp_path / kind, output, "q4_0")
    assert {name: formats(output)[f"{name}.weight"] for name in expected} == expected
    report = inspect_model(output)
    assert (report.quant, report.bytes) == ("Q4_0", output.stat().st_size)
    assert (preview.tensors, preview.bytes) == (report.tensors, report.bytes)
    assert all(tensor.reason for tensor in report.tensors)


def test_a_checkpoint_without_a_tokenizer_compiles_with_a_warning(checkpoint, output, caplog):
    (checkpoint / "tokenizer.json").unlink()
    assert verify_artifact(fucina.compile(checkpoint, output)).digests
    assert "token ids only" in caplog.text


def test_sources_are_recorded_by_their_digests(checkpoint, output):
    digests = inspect_model(fucina.compile(checkpoint, output)).source_digests
    files = checkpoint.iterdir()
    assert digests == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@pytest.mark.parametrize(
    ("kind", "quant"), [("llama3", "Q8_0"), ("gpt2", "Q8_0"), ("granitemoe", "IQ4_NL")]
)
def test_the_bytes_depend_on_no_place_chunks_or_threads(tmp_path, monkeypatch, kind, quant):
    tiny_checkpoint(kind, tmp_path / "here")
    first = fucina.compile(tmp_path / "here", tmp_path / "first.gguf", quant, threads=1)
    monkeypatch.setattr(stream, "_CHUNK_WEIGHTS", 7 * 64)
    monkeypatch.setattr(stream, "_SEARCH_WEIGHTS", 7 * 64)
    there = shutil.copytree(tmp_path / "here", tmp_path / "thère 猫")
    second = fucina.compile(there, tmp_path / "second.gguf", quant, threads=3)
    assert second.read_bytes() == first.read_bytes()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["gpt2", "granitemoe"])
def test_shards_of_half_precision(tmp_path, kind, dtype):
    model = tiny_checkpoint(kind, tmp_path / "whole").to(dtype)
    model.save_pretrained(tmp_path / "shards", max_shard_size="60kB")
    model.float().save_pretrained(tmp_path / "whole")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    shards, whole = (
        fucina.compile(tmp_path / name, tmp_path / f"{name}.gguf", "F32")
        for name in ("shards", "whole")
    )
    assert contents(shards) == contents(whole)


@pytest.mark.parametrize("quant", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_a_gguf_source_gives_what_its_checkpoint_gives(checkpoint, tmp_path, output, quant):
    edit_json(checkpoint / "generation_config.json", top_k=20)
    direct = fucina.compile(checkpoint, tmp_path / "direct.gguf", quant)
    fucina.compile(fucina.compile(checkpoint, tmp_path / "f32.gguf", "F32"), output, quant)
    assert contents(output) == contents(direct)
    assert inspect_model(output).metadata == inspect_model(direct).metadata
    assert read_gguf(output).number_types == read_gguf(direct).number_types
    assert verify_artifact(output).digests


def test_a_quantised_source_keeps_its_formats_unless_asked(checkpoint, tmp_path, output):
    source = fucina.compile(checkpoint, tmp_path / "q4.gguf", "Q4_0")
    assert contents(fucina.compile(source, output)) == contents(source)
    unpacked, packed = read_gguf(fucina.compile(source, output, "F32")), read_gguf(source)
    assert set(formats(output).values()) == {"F32"}
    assert all(np.array_equal(weights(unpacked, n), weights(packed, n)) for n in packed.tensors)


def test_memory_does_not_grow_with_a_tensor(tmp_path, output):
    tiny_checkpoint("llama", tmp_path, intermediate_size=2**17, num_hidden_layers=1)
    tracemalloc.start()
    try:
        fucina.compile(tmp_path, output, threads=2)
        assert tracemalloc.get_traced_memory()[1] < 24e6  # Each matrix has 34 MB.
    finally:
        tracemalloc.stop()


def test_names_that_cannot_be_written(checkpoint, output):
    with pytest.raises(UnsupportedError, match="does not write IQ2_M; it writes F32, F16"):
        fucina.compile(checkpoint, output, "iq2_m")
    with pytest.raises(InputError, match="'int4' is not a quantisation"):
        fucina.compile(checkpoint, output, "int4")


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (1e5, "too large for F16")])
def test_bad_weights_are_named_and_the_old_output_is_kept(checkpoint, output, value, message):
    before = fucina.compile(checkpoint, output).read_bytes()
    edit_weights(checkpoint, {"model.layers.1.mlp.up_proj.weight": torch.full((160, 64), value)})
    with pytest.raises(NumericalError, match=f"layers.1.mlp.up_proj.*{message}"):
        fucina.compile(checkpoint, output, "F16")
    assert output.read_bytes() == before
    assert list(output.parent.iterdir()) == [output]


def test_the_output_never_replaces_its_source_or_a_folder(checkpoint, output):
    fucina.compile(checkpoint, output, "F16")
    for source, target in [(output, output), (checkpoint, checkpoint / "model.safetensors")]:
        with pytest.raises(InputError, match="is the source"):
            fucina.compile(source, target, "Q4_0")
    with pytest.raises(InputError, match="is a folder"):
        fucina.compile(checkpoint, output.parent)


def test_the_output_replaces_a_model_or_an_empty_file_and_nothing_else(checkpoint, output):
    (notes := output.with_name("notes")).parent.mkdir(exist_ok=True)
    notes.write_text("Mine")
    with pytest.raises(InputError, match="exists, and is no GGUF file"):
        fucina.compile(checkpoint, notes)
    assert notes.read_text() == "Mine"
    notes.write_text("")
    sizes = [fucina.compile(checkpoint, notes, quant).stat().st_size for quant in ("F16", "Q8_0")]
    assert sizes[0] > sizes[1] > 0


def test_too_little_disk_is_refused_before_any_work(checkpoint, output, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=50_000))
    with pytest.raises(CapacityError, match=r"needs \d+\.\d kB, but its disk has 50\.0 kB free"):
        fucina.compile(checkpoint, output)


@posix
def test_a_disk_that_fills_halfway_leaves_nothing(checkpoint, output):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (80_000, 80_000))"
    errors = start_compile(checkpoint, output, prelude).communicate(timeout=120)[1]
    assert f"CapacityError: Could not write {output}" in errors
    assert list(output.parent.iterdir()) == []


PAUSE_AT_SECOND_BLOCK = """
import time
convert = rounding.convert
def pausing(rows, stored, wanted, label):
    if "layers.1." in label:
        print("halfway", flush=True)
        time.sleep(60)
    return convert(rows, stored, wanted, label)
rounding.convert = pausing
"""


@posix
def test_a_compile_killed_halfway_leaves_nothing_and_is_cleared_up(checkpoint, output):
    with start_compile(checkpoint, output, PAUSE_AT_SECOND_BLOCK) as process:
        try:
            assert process.stdout.readline().startswith("halfway")
            (draft,) = output.parent.glob("*/draft")
            # A second compile, beside the living first, neither waits for it nor disturbs it.
            assert verify_artifact(fucina.compile(checkpoint, output)).digests
            assert draft.stat().st_size > 0
            output.unlink()
        finally:
            process.kill()
    assert draft.exists()
    assert not output.exists()
    fucina.compile(checkpoint, output)
    assert list(output.parent.iterdir()) == [output]
