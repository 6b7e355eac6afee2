import codecs
import json
import os
import shutil
from pathlib import Path

import pytest

import fucina
from fucina.errors import FormatError, InputError, StorageError, UnsupportedError
from fucina.llm.artifact import inspect_model
from fucina.llm.sources import (
    Folder,
    GgufPath,
    HubGguf,
    HubId,
    at_revision,
    load_tokenizer,
    locate,
    open_source,
)
from tests.llm.checkpoints import edit_json, tiny_checkpoint, tiny_tokenizer


@pytest.fixture
def folder(tmp_path):
    tiny_checkpoint("llama", tmp_path / "model")
    return tmp_path / "model"


def opened(folder):
    return open_source(locate(folder))


def test_what_a_name_stands_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner" / "local").mkdir(parents=True)
    (tmp_path / "weights").touch()
    assert locate("owner/local") == Folder(tmp_path / "owner" / "local")
    assert locate("weights") == GgufPath(tmp_path / "weights")
    assert locate("owner/Model-1.7B") == HubId("owner/Model-1.7B")


@pytest.mark.parametrize(
    "name", ["missing.gguf", "owner/missing.gguf", "./missing", "/no/such", "a/b/c", Path("a/b")]
)
def test_a_missing_path_is_not_looked_for_on_the_hub(name):
    with pytest.raises(InputError, match="There is no file or folder"):
        locate(name)


@pytest.mark.parametrize("name", ["", " ", "a\0b", None, 3, b"bytes"])
def test_what_is_no_name_at_all(name):
    with pytest.raises(InputError, match="is not the name of a model"):
        locate(name)


def test_near_misses_get_their_mend(folder, tmp_path):
    with pytest.raises(InputError, match="Give its folder"):
        opened(folder / "model.safetensors")
    (tmp_path / "model.gguf").touch()
    with pytest.raises(InputError, match=r"no config\.json.* such as .*model\.gguf"):
        opened(tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="safetensors only"):
        opened(folder)


def test_files_saved_with_a_bom_and_crlf(folder):
    edit_json(folder / "generation_config.json", temperature=0.5)
    clean = inspect_model(folder)
    for path in (folder / "config.json", folder / "generation_config.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
        path.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert inspect_model(folder) == clean


@pytest.mark.parametrize("text", ["", '{"a": 1,}', "[]", "[" * 100_000, " " * (2**25 + 1)], ids=len)
def test_a_config_that_is_no_json_object(folder, text):
    (folder / "config.json").write_text(text)
    with pytest.raises(FormatError, match=r"config\.json"):
        opened(folder)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        ({"temperature": 1, "top_k": 20, "top_p": None}, {"temp": 1.0, "top_k": 20}),
        ({"top_p": 0.5, "min_p": 0.25, "top_k": -1}, {"top_p": 0.5, "min_p": 0.25, "top_k": 0}),
        ({"do_sample": True, "top_k": 7}, {"temp": 1.0, "top_k": 7}),
        ({"do_sample": False, "repetition_penalty": 1.5}, {"temp": 0.0, "penalty_repeat": 1.5}),
    ],
)
def test_sampling_defaults(folder, fields, expected):
    edit_json(folder / "generation_config.json", **fields)
    metadata = opened(folder).metadata
    found = {key.split(".")[-1]: value for key, value in metadata.items() if ".sampling." in key}
    assert found == expected


def test_an_impossible_sampling_default(folder):
    edit_json(folder / "generation_config.json", top_p=90)
    with pytest.raises(FormatError, match=r"generation_config\.json: 'top_p' is 90"):
        opened(folder)


def safetensors_file(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(64)


def entry(shape, first, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [first, end]}


DAMAGED = {
    "is cut off: .* its header": b"\1\2",
    "header claims": bytes([255] * 64),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "not valid JSON": (4).to_bytes(8, "little") + b"{{{{",
    "'w' has no valid type": safetensors_file({"w": entry([-1, -1], 0, 4)}),
    "'v' has no valid type": safetensors_file({"v": "text"}),
    "'w' contradicts its shape": safetensors_file({"w": entry([3], 0, 8)}),
    "'b' overlaps": safetensors_file({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}),
    "is cut off: .* tensor 'w'": safetensors_file({"w": entry([2**60], 0, 2**62)}),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_weights(folder, message):
    (folder / "model.safetensors").write_bytes(DAMAGED[message])
    with pytest.raises(FormatError, match=rf"model\.safetensors.*{message}"):
        opened(folder)


def test_faults_among_shards(tmp_path):
    tiny_checkpoint("llama", tmp_path / "whole").save_pretrained(tmp_path, max_shard_size="200kB")
    first, second = sorted(tmp_path.glob("*.safetensors"))[:2]
    os.truncate(second, second.stat().st_size - 1)
    with pytest.raises(FormatError, match=f"{second.name} is cut off: .* the tensor '"):
        opened(tmp_path)
    shutil.copy(first, second)
    with pytest.raises(FormatError, match="so has another shard"):
        opened(tmp_path)
    second.unlink()
    with pytest.raises(StorageError, match=second.name):
        opened(tmp_path)
    edit_json(
        tmp_path / "model.safetensors.index.json", weight_map={"w": "whole/model.safetensors"}
    )
    with pytest.raises(FormatError, match="files beside it"):
        opened(tmp_path)


def test_a_tokenizer_needs_no_weights(folder, tmp_path):
    artifact = fucina.compile(folder, tmp_path / "model.gguf")
    (folder / "model.safetensors").unlink()
    text = "The smith<|im_end|> heats 猫"
    for source in (folder, artifact):
        assert load_tokenizer(source).encode(text) == tiny_tokenizer().encode(text)


def test_hub_names_with_a_revision_or_a_file(tmp_path):
    assert locate("a/b@refs/pr/1") == HubId("a/b", "refs/pr/1")
    assert locate("a/b:Q4/b-Q4_0.gguf") == HubGguf("a/b", None, "Q4/b-Q4_0.gguf")
    assert locate(at_revision("a/b:Q4_K_M", "v1.0")) == HubGguf("a/b", "v1.0", "Q4_K_M")
    for source, revision, message in [
        (tmp_path, "main", "Only a hub id has revisions"),
        ("a/b@v1", "v2", "already names a revision"),
        ("a/b", "x/../..", "not the name of a branch"),
        ("a/b", "", "not the name of a branch"),
        ("llama3:8b", "main", "owner/name:Q4_K_M"),
    ]:
        with pytest.raises(InputError, match=message):
            at_revision(source, revision)
