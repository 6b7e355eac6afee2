import pytest

from tests.llm.checkpoints import tiny_checkpoint


@pytest.fixture
def checkpoint(tmp_path):
    tiny_checkpoint("llama", tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


@pytest.fixture
def output(tmp_path):
    """A path in a folder that holds nothing else."""
    (tmp_path / "output").mkdir()
    return tmp_path / "output" / "model.gguf"
