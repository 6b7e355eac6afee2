import json
import logging

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers

from fucina.errors import FormatError, InputError, UnsupportedError
from fucina.llm.gguf import encode_header
from fucina.llm.sources import load_tokenizer
from fucina.llm.text import Tokenizer, keys, splitting, tokenizer_metadata
from fucina.llm.text.keys import TokenType
from tests.llm.text.samples import LLAMA3_TEMPLATE, edit_json, plain_gguf, save_llama3

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(tmp_path):
    return save_llama3(tmp_path)


def chat_text(folder, **arguments):
    tokenizer = load_tokenizer(folder)
    return tokenizer.decode(tokenizer.encode_chat(HELLO, **arguments))


def test_byte_level_keys(llama3):
    size = len(llama3.oracle)
    metadata = tokenizer_metadata(llama3.folder, size + 2)
    assert (metadata[keys.MODEL], metadata[keys.PRE]) == ("gpt2", "llama-bpe")
    assert (metadata[keys.ADD_BOS], metadata[keys.ADD_EOS]) == (True, False)
    assert metadata[keys.TOKENS][-4:] == [
        "<|eot_id|>",
        "<think>",
        f"[PAD{size}]",
        f"[PAD{size + 1}]",
    ]
    assert metadata[keys.TOKEN_TYPES][-4:].tolist() == [3, 4, 5, 5]
    assert metadata[keys.CHAT_TEMPLATE] == LLAMA3_TEMPLATE
    for variant in (metadata, plain_gguf(metadata)):
        tokenizer = Tokenizer(variant)
        assert tokenizer.vocabulary_size == size + 2
        assert tokenizer.decode([size - 1, size]) == "<think>"


def test_sentencepiece_keys(mistral, load_case):
    metadata = mistral.metadata
    assert (metadata[keys.MODEL], metadata[keys.ADD_SPACE_PREFIX]) == ("llama", True)
    assert metadata[keys.TOKEN_TYPES][:6].tolist() == [2, 3, 3, 3, 3, 6]
    assert metadata[keys.SCORES].dtype == np.float32
    assert load_case("no-prefix").metadata[keys.ADD_SPACE_PREFIX] is False


def test_the_same_files_give_the_same_metadata(case):
    assert encode_header(tokenizer_metadata(case.folder), {}) == encode_header(case.metadata, {})


def test_every_declared_id_stops(llama3):
    ids = llama3.oracle.convert_tokens_to_ids(["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"])
    assert llama3.embedded.stop_ids == llama3.plain.stop_ids == set(ids)
    assert [llama3.metadata[key] for key in (keys.EOM_ID, keys.EOT_ID)] == ids[1:]


def test_more_stop_ids_than_gguf_has_keys(folder, llama3):
    edit_json(folder / "generation_config.json", eos_token_id=[5, 6, 7, 50256])
    edit_json(folder / "config.json", eos_token_id=8)
    named = llama3.oracle.convert_tokens_to_ids(["<|end_of_text|>", "<|eot_id|>"])
    assert load_tokenizer(folder).stop_ids == {5, 6, 7, 8, *named}


def test_templates_in_a_named_list_and_in_files(folder):
    listed = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    assert (chat_text(folder), chat_text(folder, tools=[{}])) == ("plain", "tools")
    assert tokenizer_metadata(folder)[keys.CHAT_TEMPLATE_NAMES] == ["tool_use"]
    (folder / "chat_template.jinja").write_text("file")
    assert (chat_text(folder), chat_text(folder, tools=[{}])) == ("file", "file")


def test_tokens_that_only_the_settings_declare(folder):
    size = load_tokenizer(folder).vocabulary_size
    late = {"content": "<late>", "rstrip": True, "normalized": False, "special": True}
    edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder={str(size): late},
        pad_token={"__type": "AddedToken", "content": "<pad>"},
        additional_special_tokens=["<extra>"],
    )
    text = "a<late>  b<pad><extra>"
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert {size, size + 1, size + 2} < set(expected)
    assert load_tokenizer(folder).encode(text, add_special_tokens=True) == expected


def test_special_tokens_map_names_the_end_of_text(folder, llama3):
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "<|eot_id|>"})
    eot = llama3.metadata[keys.EOT_ID]
    assert tokenizer_metadata(folder)[keys.NAMED_IDS["eos_token"]] == eot


def test_added_tokens_past_the_embedding_are_text(llama3):
    first = llama3.oracle.convert_tokens_to_ids("<|eot_id|>")
    tokenizer = Tokenizer(tokenizer_metadata(llama3.folder, first))
    ids = tokenizer.encode("<|eot_id|><think>")
    assert max(ids) < first
    assert tokenizer.decode(ids) == "<|eot_id|><think>"


def test_training_settings_do_not_cut_a_prompt(folder, llama3):
    path = str(folder / "tokenizer.json")
    saved = tokenizers.Tokenizer.from_file(path)
    saved.enable_truncation(4)
    saved.enable_padding(length=100)
    saved.save(path)
    text = "The smith heats the iron in the forge."
    assert load_tokenizer(folder).encode(text) == llama3.embedded.encode(text)


def test_bom_and_crlf_read_as_clean_files(folder):
    (folder / "chat_template.jinja").write_text(LLAMA3_TEMPLATE)
    clean = tokenizer_metadata(folder)
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_equal(tokenizer_metadata(folder), clean)


@pytest.mark.parametrize(
    "name",
    [
        *("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"),
        *("deepseek-coder", "deepseek-llm", "falcon", "default"),
    ],
)
def test_no_splitting_is_taken_for_another(name):
    rule = splitting.by_name(name)
    assert splitting.recognise(rule.pre_tokenizer(), rule.whole_words) == name


def test_a_splitting_is_known_however_it_is_spelt():
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    assert splitting.recognise(byte_level, False) == "gpt-2"
    assert splitting.recognise(digits, False) == "smollm"


def test_a_splitting_with_no_name_still_runs(folder, caplog):
    step = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": False,
    }
    edit_json(folder / "tokenizer.json", pre_tokenizer=step)
    with caplog.at_level(logging.INFO, "fucina"):
        metadata = tokenizer_metadata(folder)
    assert keys.PRE not in metadata
    assert "may differ" in caplog.text
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode("the  forge 12345")
    assert Tokenizer(metadata).encode("the  forge 12345", True) == expected


def test_an_unflagged_role_token_is_a_control_token(folder):
    description = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    added = [token | {"special": False} for token in description["added_tokens"]]
    edit_json(folder / "tokenizer.json", added_tokens=added)
    metadata = tokenizer_metadata(folder)
    assert metadata[keys.TOKEN_TYPES][metadata[keys.EOT_ID]] == TokenType.CONTROL


def test_a_checkpoint_without_a_tokenizer(tmp_path):
    assert tokenizer_metadata(tmp_path, 100) == {keys.MODEL: "none"}
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b'{"model": {', "damaged"),
        ("tokenizer.json", b"", "damaged"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 4000000000}, "merges": []}}', "limit"),
        ("tokenizer_config.json", b"{", "not valid JSON"),
        ("tokenizer_config.json", b"[" * 100_000, "not valid JSON"),
        ("tokenizer_config.json", b'{"eos_token": "\\ud800"}', "not valid JSON"),
        ("tokenizer_config.json", b'{"chat_template": 5}', "must be a string"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"1": 2}}', "added tokens"),
        ("generation_config.json", b"[]", "JSON object"),
        ("generation_config.json", b'{"eos_token_id": [1, 2.0]}', "eos_token_id .* holds 2.0"),
        ("config.json", b'{"eos_token_id": "2"}', "whole number"),
        ("chat_template.jinja", b"caf\xe9", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_damaged_file_is_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(FormatError, match=message) as caught:
        tokenizer_metadata(folder)
    assert name in str(caught.value)


def test_a_tokenizer_for_a_larger_model_is_refused(folder):
    with pytest.raises(FormatError, match="the model has only 100"):
        tokenizer_metadata(folder, 100)


def test_another_kind_of_tokenizer_is_refused_by_name(folder):
    model = tokenizers.models.WordPiece({"[UNK]": 0}, unk_token="[UNK]")
    tokenizers.Tokenizer(model).save(str(folder / "tokenizer.json"))
    with pytest.raises(UnsupportedError, match="WordPiece"):
        tokenizer_metadata(folder)
