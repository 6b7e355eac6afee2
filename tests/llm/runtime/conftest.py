import pytest

import fucina
from tests.llm.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint("llama", folder)
    return fucina.compile(folder, folder / "tiny.gguf", quant="Q8_0")


@pytest.fixture
def model(tiny_gguf):
    with fucina.load(tiny_gguf, device="cpu", threads=1) as loaded:
        yield loaded
