import json

import tokenizers

from fucina.llm.text import Tokenizer, backend, keys
from fucina.llm.text.embedded import embedding_keys, filled_outline
from tests.llm.text.samples import plain_gguf


def whole(metadata):
    return json.dumps(filled_outline(metadata))


def test_an_outline_leaves_out_the_vocabulary_and_gives_back_the_checkpoints_model(case):
    assert isinstance(json.loads(case.metadata[keys.OUTLINE])["model"]["vocab"], int)
    original = tokenizers.Tokenizer.from_file(str(case.folder / "tokenizer.json"))
    restored = tokenizers.Tokenizer.from_str(whole(case.metadata))
    assert json.loads(restored.to_str())["model"] == json.loads(original.to_str())["model"]


def test_an_outline_builds_what_the_library_reads_from_the_whole_file(case):
    read = tokenizers.Tokenizer.from_str(whole(case.metadata))
    assert backend.from_metadata(case.metadata).to_str() == read.to_str()


def test_byte_level_merges_are_left_out_too(llama3):
    assert json.loads(llama3.metadata[keys.OUTLINE])["model"]["merges"] is None


def test_what_the_arrays_cannot_give_back_is_kept():
    description = {"model": {"vocab": {"a": 0, "b c": 2, "ab c": 3}, "merges": [["a", "b c"]]}}
    description["added_tokens"] = []
    arrays = {keys.TOKENS: ["a", "[PAD1]", "b c", "ab c"], keys.MERGES: ["a b c"]}
    assert json.loads(whole(arrays | embedding_keys(description, arrays))) == description


def test_a_whole_tokenizer_json_is_read(llama3):
    description = json.loads(whole(llama3.metadata)) | {"normalizer": {"type": "Lowercase"}}
    metadata = plain_gguf(llama3.metadata) | {keys.TOKENIZER_JSON: json.dumps(description)}
    ids = Tokenizer(metadata).encode("HELLO")
    assert ids == llama3.embedded.encode("hello") != llama3.plain.encode("HELLO")
