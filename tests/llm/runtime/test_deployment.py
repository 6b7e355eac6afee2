import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fucina
from fucina.errors import CapacityError, FormatError, InputError, NumericalError, UnsupportedError
from fucina.llm.gguf import read_gguf
from fucina.llm.runtime import deployment
from tests.llm.checkpoints import tiny_checkpoint
from tests.llm.ggufs import rewrite

LOAD = "import sys, fucina; print(fucina.load(sys.argv[1], 'cpu').logits([1, 2, 3]).sum())"
PAUSE = """
import time
from fucina.llm.kernels.cpu import layout
layout.pack = lambda *_: print(flush=True) or time.sleep(60)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, fucina_home, model):
    """An empty cache of deployments, beside kernels that are already compiled."""
    (cache := tmp_path / "home" / "cache").mkdir(parents=True)
    (cache / "kernels").symlink_to(fucina_home / "cache" / "kernels")
    monkeypatch.setenv("FUCINA_HOME", str(cache.parent))
    return cache / "deployments"


@pytest.fixture
def artifact(tiny_gguf, tmp_path):
    return shutil.copy(tiny_gguf, tmp_path / "model.gguf")


def logits(artifact):
    with fucina.load(artifact, "cpu") as model:
        return model.logits([1, 2, 3])


def spoil(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"rust")


def start(script, artifact):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, artifact]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def test_a_warm_start_reads_no_weights_of_the_artifact(folder, artifact, monkeypatch):
    expected = logits(artifact)
    monkeypatch.setattr(type(read_gguf(artifact)), "read_rows", None)
    assert np.array_equal(logits(artifact), expected)


def test_it_follows_its_artifact(folder, artifact, tmp_path):
    before = logits(artifact)
    tiny_checkpoint("llama", tmp_path / "other", attention_bias=True)
    moved = shutil.copy(fucina.compile(tmp_path / "other", artifact), tmp_path / "moved.gguf")
    after = logits(artifact)
    assert not np.array_equal(after, before)
    artifact.unlink()
    assert np.array_equal(logits(moved), after)
    assert len(list(folder.iterdir())) == 1


def test_another_file_of_the_same_size_and_time_is_noticed(folder, artifact, tmp_path):
    other = rewrite(artifact, tmp_path / "other.gguf", keep=lambda key: "fucina" not in key)
    shutil.copy(other, artifact)
    spoil(other, read_gguf(other).tensors["output.weight"].offset + 4)
    for path in (artifact, other):
        os.utime(path, (1, 1))
    before = logits(artifact)
    other.replace(artifact)
    assert not np.array_equal(logits(artifact), before)


def test_verifying_discards_one_that_is_damaged_inside(folder, artifact, caplog):
    expected = logits(artifact)
    (path,) = folder.iterdir()
    deployment.discard_damaged_deployments(artifact)
    spoil(path, 100_000)
    assert not np.array_equal(logits(artifact), expected)
    deployment.discard_damaged_deployments(artifact)
    assert "was damaged" in caplog.text
    assert np.array_equal(logits(artifact), expected)


@pytest.mark.parametrize("keep", [slice(0), slice(-1), slice(5000), slice(256, None)])
def test_a_cut_off_one_is_rebuilt(folder, artifact, keep):
    expected = logits(artifact)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[keep])
    assert np.array_equal(logits(artifact), expected)


def test_one_of_another_version_is_rebuilt(folder, artifact, monkeypatch):
    logits(artifact)
    (path,) = folder.iterdir()
    monkeypatch.setattr(deployment, "FORMAT_VERSION", 7)
    logits(artifact)
    assert b'"version": 7' in path.read_bytes()


def test_a_damaged_tensor_is_named_before_any_kernel_runs(folder, artifact):
    spoil(artifact, read_gguf(artifact).tensors["blk.1.ffn_up.weight"].offset + 100)
    for use in (logits, lambda source: fucina.compile(source, source.with_name("laundered.gguf"))):
        with pytest.raises(FormatError, match=r"model\.gguf.*'blk\.1\.ffn_up\.weight'"):
            use(artifact)
    assert artifact.exists()


def test_changed_settings_get_a_warning(folder, artifact, tmp_path, caplog):
    logits(artifact)
    assert not caplog.text
    logits(rewrite(artifact, tmp_path / "edited.gguf", {"llama.rope.freq_base": 5.0}))
    assert "have changed since it was compiled" in caplog.text


def test_a_damaged_artifact_in_the_cache_is_compiled_again(folder, tmp_path):
    tiny_checkpoint("llama", tmp_path / "checkpoint")
    expected = logits(tmp_path / "checkpoint")
    (cached,) = folder.with_name("artifacts").glob("*.gguf")
    spoil(cached, read_gguf(cached).tensors["output.weight"].offset + 4)
    assert np.array_equal(logits(tmp_path / "checkpoint"), expected)


def test_what_could_not_run_is_not_compiled(folder, tmp_path):
    tiny_checkpoint("llama", tmp_path / "odd", head_dim=12)
    with pytest.raises(InputError, match="more than this model's 256"):
        fucina.load(tmp_path / "odd", "cpu", context=257)
    with pytest.raises(UnsupportedError, match="heads of 12"):
        fucina.load(tmp_path / "odd", "cpu")
    assert not list(folder.parent.glob("artifacts/*.gguf"))


def test_keys_past_float16_are_an_error_and_fit_float32(folder, tmp_path):
    reference = tiny_checkpoint("llama", tmp_path / "loud")
    reference.model.layers[0].self_attn.v_proj.weight.data *= 1e6
    reference.save_pretrained(tmp_path / "loud")
    with fucina.load(tmp_path / "loud", "cpu") as model, pytest.raises(NumericalError, match="f32"):
        model.generate([1, 2, 3])
    with fucina.load(tmp_path / "loud", "cpu", kv="f32") as model:
        assert np.isfinite(model.logits([1, 2, 3])).all()


def test_a_full_disk_leaves_nothing(folder, artifact):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(CapacityError, match="Could not write"):
            logits(artifact)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(folder.iterdir()) == []


def test_after_a_killed_build_two_processes_build_at_once(folder, artifact, model):
    with start(PAUSE + LOAD, artifact) as victim:
        victim.stdout.readline()
        victim.kill()
    assert list(folder.iterdir()) != []
    assert list(folder.glob("*.bin")) == []
    builders = [start(LOAD, artifact) for _ in range(2)]
    results = [process.communicate(timeout=300)[0] for process in builders]
    assert results == [f"{model.logits([1, 2, 3]).sum()!s}\n"] * 2
    assert [path.suffix for path in folder.iterdir()] == [".bin"]
