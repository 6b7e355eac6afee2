import json

import numpy as np
import pytest
from typer.testing import CliRunner

from fucina.cli import app
from fucina.errors import FormatError, InputError
from tests.llm.checkpoints import tiny_checkpoint
from tests.llm.ggufs import rewrite


def fucina(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def reject_constant(name):
    raise AssertionError(f"{name} is not JSON")


def fucina_json(*arguments):
    return json.loads(fucina(*arguments, "--json"), parse_constant=reject_constant)


@pytest.fixture
def checkpoint(tmp_path):
    tiny_checkpoint("llama", tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


@pytest.fixture
def artifact(checkpoint, tmp_path):
    fucina("compile", checkpoint, "-o", tmp_path / "model.gguf", "--quant", "Q4_0", "--threads", 1)
    return tmp_path / "model.gguf"


def test_a_dry_run_shows_the_plan_and_writes_nothing(checkpoint, artifact, tmp_path):
    command = ("compile", checkpoint, "-o", tmp_path / "dry.gguf", "--quant", "Q4_0", "--dry-run")
    (head,) = (line for line in fucina(*command).splitlines() if line.startswith("output.weight"))
    assert head.split()[1:6] == ["384x64", "Q8_0", "26.1", "kB", "head:"]
    assert fucina_json(*command)["bytes"] == artifact.stat().st_size
    assert not (tmp_path / "dry.gguf").exists()


def test_compile_needs_an_output_and_a_thread(checkpoint, tmp_path):
    with pytest.raises(InputError, match=r"-o model\.gguf"):
        fucina("compile", checkpoint)
    with pytest.raises(InputError, match="at least 1, not 0"):
        fucina("compile", checkpoint, "-o", tmp_path / "model.gguf", "--threads", 0)
    with pytest.raises(InputError, match="is a folder"):
        fucina("compile", checkpoint, "-o", f"{tmp_path}/models/")
    with pytest.raises(InputError, match="runs on the CPU"):
        fucina("compile", checkpoint, "--dry-run", "--device", "cuda")


def test_inspect_shows_a_checkpoint_as_stored_and_an_artifact_as_compiled(checkpoint, artifact):
    stored, compiled = fucina_json("inspect", checkpoint), fucina_json("inspect", artifact)
    assert (stored["quant"], compiled["quant"]) == ("F32", "Q4_0")
    assert stored["parameters"] == compiled["parameters"] == 135_488
    assert compiled["metadata"]["llama.attention.layer_norm_rms_epsilon"] == 1e-5
    assert compiled["metadata"]["tokenizer.ggml.tokens"] == "[384 items]"
    assert "model.gguf: llama, 135,488 parameters, Q4_0" in fucina("inspect", artifact)


def test_what_a_file_says_stays_text(artifact):
    odd = {
        "general.architecture": "\x1b[2J[bold]",
        "\x1b]0;title\a": "\x9b",
        "nan": np.float32("nan"),
    }
    rewrite(artifact, artifact, odd)
    shown = fucina("inspect", artifact)
    assert shown.replace("\n", "").isprintable()
    assert "[bold]" in shown
    assert "cannot run it" in shown
    assert fucina_json("inspect", artifact)["architecture"] == "\x1b[2J[bold]"


def test_verify(artifact):
    assert "all 21 tensors match their digests" in fucina("verify", artifact)
    assert fucina_json("verify", artifact)["digests"] is True
    artifact.write_bytes(artifact.read_bytes()[:-1])
    with pytest.raises(FormatError, match=r"cut off.*'output\.weight'"):
        fucina("verify", artifact)
