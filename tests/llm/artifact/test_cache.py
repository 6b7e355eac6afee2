import os
import subprocess
import sys

import pytest
import torch

import fucina
from fucina.errors import CapacityError, InputError, StorageError
from fucina.llm.artifact import open_artifact, verify_artifact
from fucina.llm.artifact.peek import peek
from tests.llm.checkpoints import edit_json, edit_weights
from tests.llm.ggufs import rewrite, weights


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FUCINA_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def start(script, source):
    prelude = "import sys\nfrom fucina.llm.artifact import open_artifact\n"
    command = [sys.executable, "-c", prelude + script, source]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_a_checkpoint_is_admitted_and_compiled_once_for_each_format(checkpoint, home):
    admitted = []
    first = open_artifact(checkpoint, admit=admitted.append)
    again = open_artifact(f"{checkpoint}/../checkpoint/", "q8_0", admit=admitted.append)
    other = open_artifact(checkpoint, "F16", admit=admitted.append)
    assert (again.path, again.stamp) == (first.path, first.stamp)
    sizes = [blueprint.size() for blueprint in admitted]
    assert sizes == [first.path.stat().st_size, other.path.stat().st_size]
    assert set(home.rglob("*.gguf")) == {first.path, other.path}


def test_a_model_that_is_not_admitted_is_not_compiled(checkpoint, home):
    def refuse(blueprint):
        raise CapacityError("too large")

    with pytest.raises(CapacityError, match="too large"):
        open_artifact(checkpoint, admit=refuse)
    assert not home.exists()


def test_a_changed_folder_is_noticed_and_its_old_artifact_removed(checkpoint, home):
    open_artifact(checkpoint)
    edit_weights(checkpoint, {"model.norm.weight": torch.full((64,), 3.0)})
    assert (weights(open_artifact(checkpoint), "output_norm.weight") == 3).all()
    edit_json(checkpoint / "generation_config.json", temperature=0.5)
    assert open_artifact(checkpoint).metadata["general.sampling.temp"] == 0.5
    (checkpoint / "chat_template.jinja").unlink()
    latest = open_artifact(checkpoint)
    assert "tokenizer.chat_template" not in latest.metadata
    assert list(home.rglob("*.gguf")) == [latest.path]


def test_a_cut_off_artifact_in_the_cache_is_compiled_again(checkpoint):
    os.truncate(open_artifact(checkpoint).path, 60_000)
    assert verify_artifact(open_artifact(checkpoint).path).digests


@pytest.mark.parametrize(
    "keys", [{"general.architecture": "llamb"}, {"fucina.artifact.version": 3}]
)
def test_damage_that_looks_like_an_unknown_model_is_compiled_again_too(checkpoint, keys):
    path = open_artifact(checkpoint).path
    rewrite(path, path, keys)
    assert peek(checkpoint).metadata["general.architecture"] == "llama"
    assert verify_artifact(open_artifact(checkpoint).path).digests


def test_a_warm_start_opens_no_weights_and_imports_no_heavy_library(checkpoint):
    open_artifact(checkpoint)
    script = """
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
open_artifact(sys.argv[1])
print([name for name in opened if name.endswith(".safetensors")], end=" ")
print(sorted({"gguf", "huggingface_hub", "ml_dtypes", "safetensors"} & sys.modules.keys()))
"""
    assert start(script, checkpoint).communicate(timeout=120)[0] == "[] []\n"


def test_processes_that_start_together_share_one_artifact(checkpoint, home):
    script = """
import time
file = open_artifact(sys.argv[1], admit=lambda size: time.sleep(0.5))
print(file.path, file.stamp, file.read_rows("output.weight", 0, 1).sum())
"""
    processes = [start(script, checkpoint) for _ in range(3)]
    outputs = {process.communicate(timeout=120)[0] for process in processes}
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert len(outputs) == 1
    (artifact,) = home.rglob("*.gguf")
    assert verify_artifact(artifact).digests


def test_a_gguf_runs_as_it_is(checkpoint, output, home):
    fucina.compile(checkpoint, output, "Q4_0")
    undeclared = rewrite(output, output.with_name("bare.gguf"), {"general.file_type": None})
    for path in (output, undeclared):
        assert open_artifact(path).path == open_artifact(path, "q4_0").path == path
        with pytest.raises(InputError, match="is Q4_0, not Q8_0"):
            open_artifact(path, "Q8_0")
    assert not home.exists()


def test_a_cache_that_cannot_be_made(checkpoint, home):
    home.write_text("a file in the way")
    with pytest.raises(StorageError, match="FUCINA_HOME"):
        open_artifact(checkpoint)
