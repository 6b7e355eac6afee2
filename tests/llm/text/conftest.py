import functools
from pathlib import Path
from types import SimpleNamespace

import pytest

from fucina.llm.text import TOKENIZER_FILES, Tokenizer, tokenizer_metadata
from tests.llm.text.samples import plain_gguf, save_llama3, save_sentencepiece

HUB = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
BUILT = {
    "llama3": save_llama3,
    "mistral": save_sentencepiece,
    "llama2": functools.partial(save_sentencepiece, model_type="llama", legacy=False),
    "llama2-legacy": functools.partial(save_sentencepiece, model_type="llama", legacy=True),
    "no-prefix": functools.partial(save_sentencepiece, model_type="llama", add_prefix_space=False),
}


def download(repository):
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, "tokenizer.json")
        if isinstance(cached, str):
            return Path(cached).parent
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=TOKENIZER_FILES))
    except OSError as error:
        pytest.skip(f"could not download {repository}: {error}")


@pytest.fixture(scope="session")
def load_case(tmp_path_factory):
    """Return a function from a name to a checkpoint's tokenizer, ours and transformers'."""
    import transformers

    @functools.cache
    def load(name):
        folder = download(HUB[name]) if name in HUB else BUILT[name](tmp_path_factory.mktemp(name))
        metadata = tokenizer_metadata(folder)
        oracle = transformers.AutoTokenizer.from_pretrained(folder)
        return SimpleNamespace(
            folder=folder,
            metadata=metadata,
            embedded=Tokenizer(metadata),
            plain=Tokenizer(plain_gguf(metadata)),
            oracle=oracle,
            controls=[t.content for t in oracle.added_tokens_decoder.values() if t.special],
        )

    return load


@pytest.fixture(
    scope="session",
    params=[*(pytest.param(name, marks=pytest.mark.hub) for name in HUB), *BUILT],
)
def case(request, load_case):
    return load_case(request.param)


@pytest.fixture(scope="session")
def llama3(load_case):
    return load_case("llama3")


@pytest.fixture(scope="session")
def mistral(load_case):
    return load_case("mistral")
